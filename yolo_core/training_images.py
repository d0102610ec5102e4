"""The record of the images that a model was trained on. It does not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

_HASH_BYTES = 8  # the chance of a collision between 100,000 evaluated and 10 million training images is 5e-8


def truncate_digests(digests: Iterable[bytes]) -> np.ndarray:
    """Return the (n,) int64 content hashes of the images whose source files have the SHA-256 `digests`."""
    return np.frombuffer(b"".join(digest[:_HASH_BYTES] for digest in digests), "<i8")


@dataclass(frozen=True, eq=False)
class TrainingImages:
    """The training images of a model and of the models that it was initialized from. `a | b` is the union."""

    content_hashes: np.ndarray = field(default_factory=lambda: truncate_digests([]))
    """(n,) int64, from `truncate_digests`."""
    dataset_fingerprints: tuple[str, ...] = ()
    """Prepared datasets whose train split also belongs to the record, but whose content hashes are unknown."""

    def __or__(self, other: "TrainingImages") -> "TrainingImages":
        return TrainingImages(
            np.union1d(self.content_hashes, other.content_hashes),
            tuple(sorted({*self.dataset_fingerprints, *other.dataset_fingerprints})),
        )
