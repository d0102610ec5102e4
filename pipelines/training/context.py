"""The interface between the training loop and the process that runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from pipelines.data.loader import BatchLoader, load_batches_locally
from pipelines.training.events import Event
from yolo_core import devices


@dataclass(frozen=True)
class WorkerContext:
    """A worker's rank, device, data loader and callbacks. The defaults describe a single process without Ray.

    `report_metrics`, `is_preempted` and `is_pruned` are collective: all ranks must call them together.
    """

    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=devices.get_default_device)
    load_batches: BatchLoader = load_batches_locally
    send_event: Callable[[Event], None] = lambda event: None
    """Sends an event to the driver. The events of ranks other than 0 are discarded."""
    report_metrics: Callable[[dict[str, float]], None] = lambda metrics: None
    """Reports to Ray Train and Ray Tune."""
    is_preempted: Callable[[], bool] = lambda: False
    """Whether a node has received a preemption notice since the previous call."""
    is_pruned: Callable[[], bool] = lambda: False
    """Whether the sweep has asked this run to stop."""
