"""Loss scaling for fp16, whose small gradients would underflow."""

import torch
from torch import Tensor

_INITIAL_SCALE = 2.0**12
_GROWTH_FACTOR = 2 ** (1 / 2000)  # the scale doubles in 2,000 finite steps
_BACKOFF_FACTOR = 0.5


class LossScaler:
    """Unlike `torch.amp.GradScaler`, it leaves the overflow check to the caller, who needs it for bf16 too."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.is_enabled = dtype == torch.float16
        self.scale = torch.full((), _INITIAL_SCALE if self.is_enabled else 1.0, device=device)

    def update(self, has_overflowed: Tensor) -> None:
        if self.is_enabled:
            self.scale.mul_(torch.where(has_overflowed, _BACKOFF_FACTOR, _GROWTH_FACTOR))
