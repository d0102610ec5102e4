"""Batch requests, and loading them in the current process. `ray_loader` loads the same requests with Ray Data."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from pipelines.data.dataset import ByteRange, Split
from pipelines.storage import filesystem
from yolo_core.images import Letterbox, decode
from yolo_core.iterators import prefetch_in_thread
from yolo_core.sixteen_bit import SixteenBitRule

_READ_THREAD_COUNT = 16
_MAX_CACHE_BYTES = 128 << 20


class BatchRequest(NamedTuple):
    """One batch to read, decode and letterbox. All its letterboxes have the same padded size."""

    batch_index: int
    image_indices: np.ndarray
    """(B,) indices into the split."""
    byte_ranges: list[ByteRange]
    letterboxes: list[Letterbox]
    sixteen_bit_rule: SixteenBitRule

    @classmethod
    def from_split(
        cls,
        batch_index: int,
        split: Split,
        image_indices: np.ndarray,
        make_letterbox: Callable[[int, int], Letterbox],
        sixteen_bit_rule: SixteenBitRule = "stretch",
    ) -> Self:
        """`make_letterbox` receives the width and height of each original image."""
        letterboxes = [make_letterbox(width, height) for width, height in split.image_sizes[image_indices].tolist()]
        return cls(batch_index, image_indices, split.get_byte_ranges(image_indices), letterboxes, sixteen_bit_rule)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(B, H, W, 3), the shape of the decoded batch."""
        width, height = self.letterboxes[0].padded_size
        return len(self.letterboxes), height, width, 3

    @property
    def byte_count(self) -> int:
        """The size of the decoded batch."""
        return math.prod(self.shape)


type LoadedBatch = tuple[BatchRequest, np.ndarray]
"""A request and its padded images: (B, H, W, 3) uint8 RGB, possibly read-only."""
type BatchLoader = Callable[[Iterable[BatchRequest]], Iterator[LoadedBatch]]
"""Loads batches in the order of their requests."""


def load_batches_locally(requests: Iterable[BatchRequest]) -> Iterator[LoadedBatch]:
    """A `BatchLoader` that decodes on a background thread of this process."""
    return prefetch_in_thread((request, decode_batch(request)) for request in requests)


class CachingBatchLoader:
    """A `BatchLoader` for recurring requests, as in validation. It caches the last call, up to `_MAX_CACHE_BYTES`."""

    def __init__(self, load_batches: BatchLoader) -> None:
        self._load_batches = load_batches
        self._cached_key: object = None
        self._cached_batches: list[LoadedBatch] = []

    def __call__(self, requests: Iterable[BatchRequest]) -> Iterator[LoadedBatch]:
        requests = list(requests)
        if sum(request.byte_count for request in requests) > _MAX_CACHE_BYTES:
            return self._load_batches(requests)
        key = [(request.image_indices.tolist(), request.shape, request.sixteen_bit_rule) for request in requests]
        if key != self._cached_key:
            # Copying releases the block in Ray's object store.
            self._cached_batches = [(request, images.copy()) for request, images in self._load_batches(requests)]
            self._cached_key = key
        return iter(self._cached_batches)


def decode_batch(request: BatchRequest) -> np.ndarray:
    """Read, decode and letterbox the images of `request`. Returns (B, H, W, 3) uint8 RGB."""
    padded_images = np.empty(request.shape, np.uint8)
    with ThreadPoolExecutor(_READ_THREAD_COUNT) as pool:
        if filesystem.is_remote(request.byte_ranges[0].pack_uri):  # each image is a separate S3 request
            encoded_images = pool.map(ByteRange.read, request.byte_ranges)
        else:
            encoded_images = map(ByteRange.read, request.byte_ranges)
        for padded_image, letterbox, data in zip(padded_images, request.letterboxes, encoded_images, strict=True):
            padded_image[:] = letterbox.paint(decode(data, sixteen_bit_rule=request.sixteen_bit_rule))
    return padded_images
