"""A run is a plan: the images and the image size of a step follow from the dataset, the seed and the step alone."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from yolo_core.images import MAX_STRIDE
from yolo_core.settings import PlanSettings

STEPS_PER_SIZE = 10
_REFERENCE_SIZE, _REFERENCE_SIZE_RANGE = 416, (320, 608)
_MIN_STEPS_FOR_LARGER_BATCH = 10_000
_MAX_FINAL_EPOCHS, _MAX_PLAIN_EPOCHS = 50, 15
_ORDER_STREAM, _SIZE_STREAM, _AUGMENTATION_STREAM = range(3)  # independent random streams


def get_multi_scale_sizes(image_size: int) -> tuple[int, ...]:
    """320 to 608 for an `image_size` of 416, and in proportion for others."""
    stride_counts = (round(image_size * bound / _REFERENCE_SIZE / MAX_STRIDE) for bound in _REFERENCE_SIZE_RANGE)
    min_size, max_size = (max(1, stride_count) * MAX_STRIDE for stride_count in stride_counts)
    return tuple(range(min_size, max_size + 1, MAX_STRIDE))


def select_batch_size(total_image_count: int) -> int:
    """For a run over this many images in all epochs. A short run gains more from many steps than their noise costs."""
    return next((size for size in (64, 32, 16) if total_image_count >= size * _MIN_STEPS_FOR_LARGER_BATCH), 8)


@dataclass(frozen=True)
class TrainingPlan:
    """Shuffled epochs, concatenated and split into equal batches. A batch may span two epochs."""

    image_count: int
    global_batch_size: int
    epochs: int
    seed: int
    image_sizes: tuple[int, ...]
    final_size: int | None = None
    final_epochs: int = 0
    """How many of the last epochs run at `final_size`."""
    plain_epochs: int = 0
    """How many of the last epochs have no mosaic and no mixup, like the images at inference."""

    @classmethod
    def from_settings(cls, settings: PlanSettings, image_count: int, image_size: int) -> Self:
        """Resolve the settings that are None."""
        epochs, final_epochs, plain_epochs = settings.epochs, settings.final_epochs, settings.plain_epochs
        return cls(
            image_count,
            settings.batch_size or select_batch_size(epochs * image_count),
            epochs,
            settings.seed,
            image_sizes=get_multi_scale_sizes(image_size) if settings.multi_scale else (image_size,),
            final_size=image_size,
            final_epochs=min(epochs // 2, _MAX_FINAL_EPOCHS) if final_epochs is None else final_epochs,
            plain_epochs=min(round(epochs / 5), _MAX_PLAIN_EPOCHS) if plain_epochs is None else plain_epochs,
        )

    @property
    def total_steps(self) -> int:
        return self.epochs_to_steps(self.epochs)

    def epochs_to_steps(self, epoch_count: int) -> int:
        """The number of steps that complete this many epochs."""
        return math.ceil(epoch_count * self.image_count / self.global_batch_size)

    def steps_to_epochs(self, step_count: int) -> int:
        """The number of epochs that are complete after this many steps."""
        return min(step_count * self.global_batch_size // self.image_count, self.epochs)

    def get_batch_indices(self, step: int, rank: int = 0, world_size: int = 1) -> np.ndarray:
        """The image indices of one rank's shard. The concatenation of all shards does not depend on `world_size`."""
        positions = step * self.global_batch_size + np.arange(self.global_batch_size)
        epochs, positions_in_epoch = np.divmod(positions, self.image_count)
        indices_by_epoch = [
            _shuffle_indices(self.image_count, self.seed, int(epoch))[positions_in_epoch[epochs == epoch]]
            for epoch in np.unique(epochs)
        ]
        return np.array_split(np.concatenate(indices_by_epoch), world_size)[rank]

    def get_final_stage_size(self, step: int) -> int | None:
        """`final_size` if the step lies in the final epochs, and otherwise None."""
        return self.final_size if step >= self.epochs_to_steps(self.epochs - self.final_epochs) else None

    def is_mosaic_disabled(self, step: int) -> bool:
        return step >= self.epochs_to_steps(self.epochs - self.plain_epochs)

    def get_image_size(self, step: int) -> int:
        if final_size := self.get_final_stage_size(step):
            return final_size
        if step == 0:  # a batch that does not fit in memory should fail at once
            return max(self.image_sizes)
        rng = np.random.default_rng([self.seed, _SIZE_STREAM, step // STEPS_PER_SIZE])
        return int(rng.choice(self.image_sizes))

    def create_rng(self, step: int, rank: int) -> np.random.Generator:
        """For one rank's augmentation and dropout in one step."""
        return np.random.default_rng([self.seed, _AUGMENTATION_STREAM, step, rank])


@functools.lru_cache(maxsize=4)
def _shuffle_indices(image_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(image_count)
