"""Saving checkpoints on a background thread, and resuming from them.

Ray Train's checkpoints are not used, so that the paths are fixed and the loop also runs without Ray.
"""

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, distributed

from pipelines.storage import filesystem
from pipelines.training.context import WorkerContext
from pipelines.training.events import Notice
from pipelines.training.job import TrainingJob
from pipelines.training.resume import ResumePoint, find_resume_point
from pipelines.training.state import (
    BEST_CHECKPOINT_PATH,
    LAST_CHECKPOINT_PATH,
    MODEL_PATH,
    PREVIOUS_CHECKPOINT_PATH,
    CheckpointProgress,
    TrainingState,
)
from yolo_core.model_file import ModelFile
from yolo_core.spec import ModelSpec
from yolo_core.training.trainer import Trainer
from yolo_core.training_images import TrainingImages

# The last checkpoint is written last: its `progress.best` refers to the best checkpoint, which must already exist.
_WRITE_ORDER = (MODEL_PATH, BEST_CHECKPOINT_PATH, LAST_CHECKPOINT_PATH)


class CheckpointManager:
    """Each checkpoint is one file, replaced atomically. If storage is slow, a new checkpoint replaces a pending one."""

    def __init__(self, job: TrainingJob, training_images: TrainingImages) -> None:
        self._job = job
        self._training_images = training_images
        self._last_path = f"{job.run_directory}/{LAST_CHECKPOINT_PATH}"
        self._previous_path = f"{job.run_directory}/{PREVIOUS_CHECKPOINT_PATH}"
        self._last_save_time = time.monotonic()
        self._pending_files: dict[str, ModelFile] = {}
        self._follows_skipped_step = False  # of the pending files
        self._pending_files_lock = threading.Lock()
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._writes: deque[Future[None]] = deque()

    def restore_checkpoint(self, trainer: Trainer, context: WorkerContext) -> TrainingState:
        """Load the newest intact checkpoint into `trainer`, if there is one. All ranks call this together."""
        # One reader, so that all ranks get the same checkpoint.
        broadcast_buffer: list[Any] = [find_resume_point(self._job.run_directory) if context.rank == 0 else None]
        if distributed.is_initialized():
            distributed.broadcast_object_list(broadcast_buffer, src=0)
        resume_point: ResumePoint = broadcast_buffer[0]
        if resume_point.notice:
            context.send_event(Notice(resume_point.notice))
        if checkpoint := resume_point.checkpoint:
            trainer.load_state_dict(checkpoint.weights, checkpoint.training_state)
            self._training_images |= checkpoint.training_images
        return resume_point.state

    def is_save_due(self) -> bool:
        return time.monotonic() - self._last_save_time >= 60 * self._job.config.checkpoint_minutes

    def save_checkpoint(
        self, trainer: Trainer, state: TrainingState, spec: ModelSpec, *, is_best: bool = False
    ) -> None:
        """Copy the state to the CPU and write it in the background. Raises the error of an earlier failed write."""
        self._last_save_time = time.monotonic()
        progress = CheckpointProgress(**dict(state), config=self._job.config.to_redacted_dict())
        ema_weights = _copy_to_cpu(trainer.ema.network.state_dict())
        training_state = _copy_to_cpu(trainer.state_dict())
        checkpoint = ModelFile(spec, ema_weights, training_state, progress.model_dump(), self._training_images)
        with self._pending_files_lock:
            self._follows_skipped_step = trainer.was_last_step_skipped()
            self._pending_files[LAST_CHECKPOINT_PATH] = checkpoint
            if is_best:
                self._pending_files[BEST_CHECKPOINT_PATH] = checkpoint
                self._pending_files[MODEL_PATH] = checkpoint.without_training_state()
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        self._writes.append(self._executor.submit(self._write_pending_files))

    def write_file(self, relative_path: str, data: bytes) -> None:
        """Write another file of the run directory in the background."""
        path = f"{self._job.run_directory}/{relative_path}"
        self._writes.append(self._executor.submit(filesystem.write_bytes, path, data))

    def wait_for_writes(self) -> None:
        for write in self._writes:
            write.result()

    def revert_to_previous_checkpoint(self) -> None:
        """After a divergence, discard a last checkpoint that follows a skipped step. Call `wait_for_writes` first."""
        if filesystem.path_exists(self._previous_path):
            filesystem.move_file(self._previous_path, self._last_path)

    def _write_pending_files(self) -> None:
        with self._pending_files_lock:
            files, self._pending_files = self._pending_files, {}
            follows_skipped_step = self._follows_skipped_step
        if not files:
            return
        # A skipped step may be the start of a divergence, so the last checkpoint is kept until a step has succeeded.
        has_previous = filesystem.path_exists(self._previous_path)
        if follows_skipped_step and not has_previous and filesystem.path_exists(self._last_path):
            filesystem.move_file(self._last_path, self._previous_path)
        for relative_path in _WRITE_ORDER:
            if relative_path in files:
                with filesystem.atomic_write_path(f"{self._job.run_directory}/{relative_path}") as local_path:
                    files[relative_path].write_file(local_path)
        if has_previous and not follows_skipped_step:
            filesystem.remove_path(self._previous_path)


def _copy_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A non-blocking copy from a GPU uses pinned memory, which is many times faster."""
    copies = {
        name: tensor.to("cpu", non_blocking=True, copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return copies
