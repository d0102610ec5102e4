"""One optimization step, and the state that it carries to the next. A step never synchronizes with the device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, distributed, nn

from yolo_core import devices
from yolo_core.cuda_graphs import GraphedFunction
from yolo_core.losses import Loss
from yolo_core.losses.targets import Targets
from yolo_core.models import Network
from yolo_core.models.blocks import enable_fused_norm
from yolo_core.settings import OptimizerSettings
from yolo_core.training.augmentation import (
    AugmentationParams,
    apply_augmentation,
)
from yolo_core.training.ema import ModelEma
from yolo_core.training.flat_tensors import flatten_state
from yolo_core.training.gradient_buckets import GradientBuckets
from yolo_core.training.loss_scaler import LossScaler
from yolo_core.training.optimizer import HybridOptimizer
from yolo_core.training.schedule import OptimizerSchedule
from yolo_core.training.step_options import StepOptions

_MAX_SKIPPED_STEPS = 5
_MAX_SKIPPED_STEPS_FP16 = 20  # the loss scale may need several steps to fall


class Trainer:
    """A network with its optimizer and EMA, alone or as one rank of a process group.

    With CUDA graphs, a step replays two: augmentation, forward and backward, which has one graph for each input shape,
    and the update of the weights and the EMA, which has one in all. The all-reduce runs between them.
    """

    def __init__(
        self,
        network: Network,
        loss: Loss,
        schedule: OptimizerSchedule,
        settings: OptimizerSettings,
        global_batch_size: int,
        device: torch.device,
        pretrained: nn.Module | None = None,
    ) -> None:
        """`pretrained` is the part of the network, or all of it, that has been trained already."""
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.loss, self.schedule, self.device = loss.to(device), schedule, device
        self.global_batch_size, self.max_device_batch = global_batch_size, settings.max_device_batch
        self.options = StepOptions.from_settings(settings, self.network, device)

        self._state = flatten_state(self.network)
        if distributed.is_initialized():  # one seed gives other initial weights on another kind of CPU
            distributed.broadcast(self._state.parameters, 0)
        self._previous_statistics = self._state.statistics.clone()
        self.ema = ModelEma(self.network)
        self.optimizer = HybridOptimizer(self.network, schedule, pretrained)
        self.loss_scaler = LossScaler(self.options.dtype, device)
        self.consecutive_skipped_steps = torch.zeros((), device=device)

        self._augment = apply_augmentation
        if self.options.fused_norm:
            enable_fused_norm(self.network)
        if self.options.compile:
            self._augment = devices.compile_static(apply_augmentation)
            self.network.forward = devices.compile_static(self.network.forward)
            self.loss.forward = devices.compile_static(self.loss.forward)  # type: ignore[method-assign]
        self._configure_step(is_backbone_frozen=False)

    @property
    def description(self) -> str:
        """Which path is active, for the run's log."""
        is_memory_limited = isinstance(self._gradient_step, GraphedFunction) and self._gradient_step.is_memory_limited
        return (
            f"{self.options.describe_path(self.device, is_memory_limited=is_memory_limited)}, {self.schedule.optimizer}"
        )

    def freeze_backbone(self, is_frozen: bool) -> None:
        """Freeze or unfreeze the backbone's weights and batch-norm statistics. All ranks call this together."""
        if is_frozen != self._is_backbone_frozen:
            self._gradients.remove_hooks()
            self._configure_step(is_backbone_frozen=is_frozen)

    def _configure_step(self, *, is_backbone_frozen: bool) -> None:
        """The buckets and the graphs both depend on which parameters are trainable."""
        self._is_backbone_frozen = is_backbone_frozen
        self.network.train()
        self.network.backbone.train(not is_backbone_frozen).requires_grad_(not is_backbone_frozen)
        self._gradients = GradientBuckets([p for p in self.network.parameters() if p.requires_grad])
        self._gradient_step = self._graph_if_enabled(self._compute_local_gradients)
        self._update_step = self._graph_if_enabled(self._update_weights)

    def _graph_if_enabled[T](self, function: Callable[..., T]) -> Callable[..., T]:
        return GraphedFunction(function, self.device) if self.options.cuda_graphs else function

    def train_step(
        self, step: int, images: Tensor, targets: Targets, augmentation: AugmentationParams | None = None
    ) -> Tensor:
        """Train on this rank's shard of a batch. Returns the shard's part of each loss term, per image of the batch.

        `images` are (B, S, S, 3) uint8 with `augmentation`, and (B, 3, S, S) floats in 0..1 without it.
        """
        # Values that change from step to step are tensors, or a graph would keep those of its capture.
        values = (
            step * self.global_batch_size,
            self.schedule.get_learning_rate(step),
            self.schedule.get_ema_weight(step),
        )
        images_seen, learning_rate, ema_weight = (torch.full((), float(v), device=self.device) for v in values)
        loss_terms = self.forward_backward(images, targets, images_seen, augmentation)
        self._update_step(learning_rate, ema_weight)
        return loss_terms

    def forward_backward(
        self, images: Tensor, targets: Targets, images_seen: Tensor, augmentation: AugmentationParams | None = None
    ) -> Tensor:
        """Leave the whole batch's gradient, times the loss scale, on every rank."""
        loss_terms = self._gradient_step(images, targets, images_seen, augmentation)
        self._gradients.all_reduce()
        return loss_terms

    def _compute_local_gradients(
        self, images: Tensor, targets: Targets, images_seen: Tensor, augmentation: AugmentationParams | None
    ) -> Tensor:
        self._previous_statistics.copy_(self._state.statistics)
        self.network.zero_grad()
        if augmentation is not None:
            images = self._augment(images, augmentation)
        accumulation_steps = self._count_accumulation_steps(len(images))
        microbatches = zip(*(tensor.tensor_split(accumulation_steps) for tensor in (images, *targets)), strict=True)
        total_terms = images.new_zeros(len(self.loss.term_names))
        for microbatch_number, (microbatch_images, *target_tensors) in enumerate(microbatches, start=1):
            if self.options.compile:  # one compiled loss for every box count
                for tensor in target_tensors:
                    torch._dynamo.mark_dynamic(tensor, 1)
            with devices.autocast(self.device, self.options.dtype):
                outputs = self.network(microbatch_images)
            loss_terms = self.loss(outputs, Targets(*target_tensors), images_seen) / self.global_batch_size
            scaled_loss = loss_terms.sum() * self.loss_scaler.scale
            self._gradients.run_backward(scaled_loss, is_last_microbatch=microbatch_number == accumulation_steps)
            total_terms += loss_terms.detach()
        return total_terms

    def _count_accumulation_steps(self, shard_size: int) -> int:
        """From the largest shard, so that all ranks agree: synchronized batch norm has collectives in each pass."""
        if not self.max_device_batch:
            return 1
        world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        largest_shard_size = math.ceil(self.global_batch_size / world_size)
        return min(math.ceil(largest_shard_size / self.max_device_batch), shard_size)

    def _update_weights(self, learning_rate: Tensor, ema_weight: Tensor) -> None:
        """Step the optimizer, unless the gradient is not finite. Ranks have the same gradient, so they agree."""
        is_skipped = ~nn.utils.get_total_norm(self._gradients.buffers).isfinite()
        self.optimizer.step(learning_rate, is_skipped, self.loss_scaler.scale if self.loss_scaler.is_enabled else None)
        self.loss_scaler.update(is_skipped)
        self.consecutive_skipped_steps.add_(1).mul_(is_skipped)
        statistics = self._state.statistics
        statistics.copy_(torch.where(is_skipped | ~statistics.isfinite(), self._previous_statistics, statistics))
        self.ema.update(self._state, ema_weight)

    def has_diverged(self) -> bool:
        """Whether too many consecutive steps had non-finite gradients. This synchronizes."""
        limit = _MAX_SKIPPED_STEPS_FP16 if self.loss_scaler.is_enabled else _MAX_SKIPPED_STEPS
        return self.consecutive_skipped_steps.item() >= limit

    def was_last_step_skipped(self) -> bool:
        """This synchronizes."""
        return bool(self.consecutive_skipped_steps.item())

    def has_finite_state(self) -> bool:
        """Whether the weights, the EMA and the optimizer's state can be saved. This synchronizes."""
        tensors = [*self.state_dict().values(), *self.ema.network.state_dict().values()]
        return all(tensor.sum().isfinite() for tensor in tensors)

    def state_dict(self) -> dict[str, Tensor]:
        """What training needs besides the EMA: the live tensors themselves, by name."""
        state = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for name, parameter in self.network.named_parameters():
            state |= {f"{kind}/{name}": tensor for kind, tensor in self.optimizer.state[parameter].items()}
        return state | {"loss_scale": self.loss_scaler.scale}

    def load_state_dict(self, ema_weights: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        self.ema.network.load_state_dict(ema_weights)
        for name, tensor in self.state_dict().items():
            if name != "loss_scale" or self.loss_scaler.is_enabled:  # a run may resume on another kind of device
                tensor.copy_(state[name])
