"""The exponential moving average (EMA) of a network's weights and batch-norm statistics."""

import copy

from torch import Tensor, distributed

from yolo_core.models import Network
from yolo_core.training.flat_tensors import FlatState, flatten_state


class ModelEma:
    """Unlike `swa_utils.AveragedModel`, it takes its weight as a tensor, so a CUDA graph can replay the update."""

    def __init__(self, network: Network) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self._state = flatten_state(self.network)

    def update(self, current_state: FlatState, weight: Tensor) -> None:
        """Move the average towards `current_state` by the fraction `weight`, a 0-D tensor on the device."""
        for average, current in zip(self._state, current_state, strict=True):
            average.lerp_(current, weight)

    def broadcast_statistics(self) -> None:
        """Give every rank the batch-norm statistics of rank 0, so that all validate the same model."""
        if distributed.is_initialized():
            distributed.broadcast(self._state.statistics, 0)
