"""Creating the `torch.distributed` process group of the Ray Train workers.

`TorchTrainer` is not used because its store listens on every interface and resolves its peers through DNS.
"""

import socket
import tempfile
import uuid
from datetime import timedelta

import ray
import torch
from ray.train.collective import broadcast_from_rank_zero
from torch import distributed

from pipelines.runtime import resources

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def initialize_process_group(rank: int, world_size: int, device: torch.device) -> None:
    """Create the default process group. All workers call this together."""
    distributed.init_process_group(
        backend="nccl" if device.type == "cuda" else "gloo",
        timeout=_COLLECTIVE_TIMEOUT,
        world_size=world_size,
        rank=rank,
        store=_create_store(rank, world_size),
    )


def _create_store(rank: int, world_size: int) -> distributed.Store:
    """On a single node, a file, which needs no socket. Rank 0 decides, because the node count can change."""
    is_single_node = len(resources.get_live_nodes()) == 1
    proposed_path = f"{tempfile.gettempdir()}/yolo-ray-{uuid.uuid4().hex}" if is_single_node else ""
    if path := broadcast_from_rank_zero(proposed_path):
        return distributed.FileStore(path, world_size)
    return _create_tcp_store(rank, world_size)


def _create_tcp_store(rank: int, world_size: int) -> distributed.TCPStore:
    """Rank 0 creates the listening socket itself, so that it is bound to the node's address only."""
    listener = socket.create_server((ray.util.get_node_ip_address(), 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname() if listener else None)
    return distributed.TCPStore(
        host,
        port,
        world_size,
        is_master=rank == 0,
        timeout=_COLLECTIVE_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
