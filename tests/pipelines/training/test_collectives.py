"""All ranks issue the same collectives in the same order. NCCL would hang or corrupt data otherwise."""

import contextlib
import itertools
import math
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipelines.config.training import TrainConfig
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.training.context import WorkerContext
from pipelines.training.job import build_detector_job
from pipelines.training.loop import TrainingLoop
from pipelines.training.state import read_outcome
from yolo_core.training import gradient_buckets

WORLD_SIZE = 3
OVERFLOW_MICROBATCH_INDEX = 5


class _CollectiveRecorder(TorchDispatchMode):
    def __init__(self, log_file):
        super().__init__()
        self._log_file = log_file

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "c10d":
            tensor = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)][-1]
            print(operator, tuple(tensor.shape), tensor.dtype, tensor.device.type, file=self._log_file, flush=True)
        return operator(*arguments, **keywords or {})


def _train_rank(rank, job, directory, has_injected_fault):
    torch.set_num_threads(1)
    gradient_buckets._MIN_BUCKET_BYTES = 100_000
    distributed.init_process_group("gloo", f"file://{directory}/store", timedelta(minutes=1), WORLD_SIZE, rank)
    microbatch_indices = itertools.count()

    def hook_loss(module, inputs, loss_terms):
        distributed.all_reduce(torch.zeros(1))  # simulates synchronized batch norm, which needs GPUs
        has_overflow = rank == 1 and next(microbatch_indices) == OVERFLOW_MICROBATCH_INDEX
        return loss_terms * (torch.nan if has_overflow else 1)

    def count_steps_from_own_shard(shard_size):
        return math.ceil(shard_size / job.config.max_device_batch)

    with (directory / f"{rank}.log").open("w") as log_file, _CollectiveRecorder(log_file):
        loop = TrainingLoop(job, WorkerContext(rank, WORLD_SIZE, torch.device("cpu")))
        loop.trainer.loss.register_forward_hook(hook_loss)
        if has_injected_fault:
            loop.trainer._count_accumulation_steps = count_steps_from_own_shard
        loop.run()


@pytest.fixture
def job(fast_train_settings):
    """Shards of 7, 6 and 6 images, with accumulation, a skipped step, unfreezing and two validations."""
    config = TrainConfig(**fast_train_settings | {"batch_size": 19, "max_device_batch": 6, "freeze_epochs": 1})
    return build_detector_job(config, prepare_dataset(config), f"{config.storage}/run")


def read_sequences(directory):
    return [(directory / f"{rank}.log").read_text().splitlines() for rank in range(WORLD_SIZE)]


def test_collectives_with_uneven_shards_are_equal_on_all_ranks(job, tmp_path):
    torch.multiprocessing.spawn(_train_rank, (job, tmp_path, False), nprocs=WORLD_SIZE)

    first_sequence, *other_sequences = read_sequences(tmp_path)
    assert other_sequences == [first_sequence] * (WORLD_SIZE - 1)
    operators = {line.split(".")[1] for line in first_sequence}
    assert operators >= {"allreduce_", "broadcast_", "gather_"}
    assert read_outcome(job.run_directory).status == "finished"


def test_collectives_with_accumulation_steps_counted_per_shard_differ(job, tmp_path):
    """Shows that the test above detects a mismatch."""
    with contextlib.suppress(ProcessExitedException, ProcessRaisedException):
        torch.multiprocessing.spawn(_train_rank, (job, tmp_path, True), nprocs=WORLD_SIZE)

    first_sequence, second_sequence, _ = read_sequences(tmp_path)
    assert any(first != second for first, second in zip(first_sequence, second_sequence, strict=False))
