"""The optimizer's hyperparameters at each step, from the settings and the length of the run."""

import math
from dataclasses import dataclass
from typing import Self

from yolo_core.settings import OptimizerSettings

LONG_RUN_STEPS = 50_000
_DEFAULT_LEARNING_RATE_AND_WEIGHT_DECAY = {
    "muon": (0.02, 0.1),
    "adamw": (0.002, 0.05),
    "adam": (0.002, 0.0005),
    "sgd": (0.01, 0.0005),
    "nesterov": (0.01, 0.0005),
}
_SHORT_RUN_STEPS = 1_000
_MAX_WARMUP_STEPS = 2_000
_FINAL_LR_FRACTION = 0.01
_MAX_EMA_SPAN_STEPS = 10_000


@dataclass(frozen=True)
class OptimizerSchedule:
    """The field names are also the names of MLflow parameters."""

    steps: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    warmup_steps: int
    pretrained_rate: float = 1.0
    """Multiplies the learning rate of pretrained parameters."""

    @classmethod
    def from_settings(cls, settings: OptimizerSettings, total_steps: int) -> Self:
        """Resolve the settings that are None or `auto`."""
        optimizer = settings.optimizer
        if optimizer == "auto":
            optimizer = "muon" if total_steps < LONG_RUN_STEPS else "nesterov"
        learning_rate, weight_decay = _DEFAULT_LEARNING_RATE_AND_WEIGHT_DECAY[optimizer]
        pretrained_rate = 1.0
        if optimizer == "muon":
            learning_rate *= min(math.sqrt(_SHORT_RUN_STEPS / total_steps), 1)
            pretrained_rate = 0.1  # its updates do not shrink with the gradient, and would overwrite good weights
        default_warmup_steps = min(total_steps / 10, _MAX_WARMUP_STEPS)
        return cls(
            total_steps,
            optimizer,
            learning_rate=settings.learning_rate or learning_rate,
            weight_decay=weight_decay if settings.weight_decay is None else settings.weight_decay,
            warmup_steps=round(default_warmup_steps if settings.warmup is None else settings.warmup * total_steps),
            pretrained_rate=pretrained_rate if settings.pretrained_rate is None else settings.pretrained_rate,
        )

    def get_learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine decay to a hundredth."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / max(self.steps - 1 - self.warmup_steps, 1)
        decaying_fraction = (1 - _FINAL_LR_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * (_FINAL_LR_FRACTION + decaying_fraction)

    def get_ema_weight(self, step: int) -> float:
        """The weight of the current parameters in the EMA, which spans the last twentieth of the steps so far."""
        return 1 / min(1 + step / 20, _MAX_EMA_SPAN_STEPS)
