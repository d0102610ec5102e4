"""Training and validation metrics, by MLflow metric name."""

import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from pipelines.evaluation.validation import ValidationResult
from pipelines.training.state import TrainingState
from yolo_core.metrics.coco import COCO_METRIC_NAMES

_MAX_CLASS_NAME_LENGTH = 100


class MetricsAccumulator:
    """Collects the losses and timings of an interval of steps. Only `reduce_metrics` synchronizes with the device."""

    def __init__(self, term_names: tuple[str, ...], global_batch_size: int, device: torch.device) -> None:
        self._term_names = term_names
        self._global_batch_size = global_batch_size
        self._is_cuda = device.type == "cuda"
        self._loss_terms: list[Tensor] = []
        self.reset_timers()

    def reset_timers(self) -> None:
        self._start_time = time.perf_counter()
        self._data_waits: list[tuple[Any, Any]] = []  # pairs of device timestamps

    def measure_data_wait[T](self, batches: Iterable[T]) -> Iterator[T]:
        """Yield `batches`, and record how long the device is idle before each."""
        wait_start = self._record_timestamp()
        for batch in batches:
            self._data_waits.append((wait_start, self._record_timestamp()))
            yield batch
            wait_start = self._record_timestamp()

    def add_loss_terms(self, loss_terms: Tensor) -> None:
        """`loss_terms` is (T,) on the device: this rank's contribution to each term in one step."""
        self._loss_terms.append(loss_terms)

    def reduce_metrics(self, state: TrainingState, image_indices: np.ndarray, *, is_timed: bool) -> dict[str, float]:
        """Return the interval's finite metrics and start the next interval. All ranks call this together.

        `image_indices` is this rank's shard of the last batch. Their sum over all ranks, `batch_checksum`, shows
        whether two runs follow the same plan. If `is_timed`, the speed is included. The totals in `state` are updated.
        """
        step_losses, checksum = self._all_reduce_losses_and_checksum(image_indices)
        metrics = {"batch_checksum": checksum}
        finite_losses = step_losses[np.isfinite(step_losses).all(axis=1)]
        if len(finite_losses):
            mean_terms = finite_losses.mean(axis=0).tolist()
            metrics |= {f"loss/{name}": loss for name, loss in zip(self._term_names, mean_terms, strict=True)}
            metrics["loss/total"] = sum(mean_terms)
            state.epoch_loss_sum += float(finite_losses.sum())
            state.epoch_step_count += len(finite_losses)
        if is_timed:
            elapsed_seconds = time.perf_counter() - self._start_time
            image_count = len(self._loss_terms) * self._global_batch_size
            metrics["speed/images_per_second"] = image_count / elapsed_seconds
            metrics["speed/data_wait_share"] = self._sum_data_wait_seconds() / elapsed_seconds
            state.timed_images += image_count
            state.timed_seconds += elapsed_seconds
        self._loss_terms = []
        self.reset_timers()
        return metrics

    def _all_reduce_losses_and_checksum(self, image_indices: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the (steps, T) loss terms and the checksum, summed over all ranks."""
        terms = torch.cat(self._loss_terms).double()
        totals = torch.cat([terms, terms.new_tensor([image_indices.sum()])])
        if distributed.is_initialized():
            distributed.all_reduce(totals)
        values = totals.cpu().numpy()
        return values[:-1].reshape(-1, len(self._term_names)), float(values[-1])

    def _record_timestamp(self) -> torch.cuda.Event | float:
        """Use the device's clock, because the host can wait for data while a GPU still has steps queued."""
        if not self._is_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _sum_data_wait_seconds(self) -> float:
        if self._is_cuda:
            return sum(start.elapsed_time(end) / 1000 for start, end in self._data_waits)
        return sum(end - start for start, end in self._data_waits)


def end_epoch(state: TrainingState) -> dict[str, float]:
    """Return the metrics of the epoch that has just ended, and reset its totals in `state`."""
    loss_sum, step_count = state.epoch_loss_sum, state.epoch_step_count
    state.epoch_loss_sum, state.epoch_step_count = 0.0, 0
    return {"loss/epoch_mean": loss_sum / step_count} if step_count else {}


def build_validation_metrics(result: ValidationResult, classes: list[str]) -> dict[str, float]:
    """Prefix each metric with its protocol, and reduce class names to the characters that MLflow accepts."""
    metrics = {"val/images": float(result.image_count)}
    for name, value in result.metrics.items():
        prefix = "val/coco_" if name in COCO_METRIC_NAMES else "val/"
        metrics[prefix + name] = value
    for label, ap in result.class_ap.items():
        sanitized_name = re.sub(r"[^\w-]", "_", classes[label])[:_MAX_CLASS_NAME_LENGTH]
        metrics[f"val_coco_ap_by_class/{label}_{sanitized_name}"] = ap
    return metrics
