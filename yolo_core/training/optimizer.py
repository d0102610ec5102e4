"""Which optimizer updates which parameter. The device decides whether a step is skipped, so nothing synchronizes."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from yolo_core.training.muon import Muon
from yolo_core.training.schedule import OptimizerSchedule

_MOMENTUM = 0.9
_ADAM_BETAS = (0.9, 0.99)

type ParamGroups = list[dict[str, Any]]


class HybridOptimizer:
    """Fused Adam or SGD. With `muon`, the hidden convolutions take Muon's update, and the rest AdamW's."""

    def __init__(self, network: nn.Module, schedule: OptimizerSchedule, pretrained: nn.Module | None = None) -> None:
        """The parameters of `pretrained` learn at `schedule.pretrained_rate` times the learning rate."""
        pretrained_parameters = set(pretrained.parameters()) if pretrained is not None else set()

        def build_groups(parameters: list[nn.Parameter]) -> ParamGroups:
            members = defaultdict(list)
            for parameter in parameters:
                lr_multiplier = schedule.pretrained_rate if parameter in pretrained_parameters else 1.0
                weight_decay = schedule.weight_decay if parameter.ndim > 1 else 0.0
                members[lr_multiplier, weight_decay].append(parameter)
            return [
                {"params": group, "lr_multiplier": lr_multiplier, "weight_decay": weight_decay}
                for (lr_multiplier, weight_decay), group in members.items()
            ]

        muon_kernels = _find_hidden_kernels(network) if schedule.optimizer == "muon" else set()
        other_groups = build_groups([p for p in network.parameters() if p not in muon_kernels])
        if schedule.optimizer in ("sgd", "nesterov"):
            self._optimizers = [_build_sgd(other_groups, nesterov=schedule.optimizer == "nesterov")]
        else:
            self._optimizers = [_build_adam(other_groups, decoupled=schedule.optimizer != "adam")]
        if muon_kernels:
            muon_groups = build_groups([p for p in network.parameters() if p in muon_kernels])
            self._optimizers.append(Muon(muon_groups, momentum=_MOMENTUM))
        self.state: dict[Tensor, dict[str, Tensor]] = {
            parameter: state for optimizer in self._optimizers for parameter, state in optimizer.state.items()
        }

    def step(self, learning_rate: Tensor, is_skipped: Tensor, loss_scale: Tensor | None) -> None:
        """All arguments are 0-D tensors on the device. The gradients are divided by `loss_scale`."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group["lr_multiplier"]
            # The fused kernels read these two, as they do under torch's GradScaler.
            optimizer.found_inf, optimizer.grad_scale = is_skipped.float(), loss_scale  # type: ignore[attr-defined]
            optimizer.step()


def _find_hidden_kernels(network: nn.Module) -> set[Tensor]:
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    return {conv.weight for conv in convolutions if conv.bias is None and conv.groups == 1}


# Both builders create the state now, because a skipped first step would leave it uninitialized.
def _build_sgd(groups: ParamGroups, *, nesterov: bool) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(groups, momentum=_MOMENTUM, nesterov=nesterov, fused=True)
    for group in groups:
        for parameter in group["params"]:
            optimizer.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    return optimizer


def _build_adam(groups: ParamGroups, *, decoupled: bool) -> torch.optim.Optimizer:
    is_cuda = groups[0]["params"][0].is_cuda
    optimizer = torch.optim.Adam(
        groups, betas=_ADAM_BETAS, fused=True, capturable=is_cuda, decoupled_weight_decay=decoupled
    )
    for group in groups:
        for parameter in group["params"]:
            optimizer.state[parameter] = {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    return optimizer
