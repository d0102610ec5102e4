"""Identify images by their content, also in datasets that were prepared without content hashes."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipelines.data.dataset import Split
from yolo_core.images import decode_downscaled, encode_image, verify_image
from yolo_core.training_images import truncate_digests

_READ_THREAD_COUNT = 16


def hash_images(split: Split) -> np.ndarray:
    """Return the (images,) int64 content hashes. Without stored ones, a downscaled copy stands for its original."""
    if split.content_hashes is not None:
        return split.content_hashes
    return _hash_packed_images(split, np.arange(len(split)))


def match_images(split: Split, other: Split) -> np.ndarray:
    """Return the (images,) mask of the images of `split` that are also in `other`."""
    other_hashes = hash_images(other)
    is_match = np.isin(hash_images(split), other_hashes)
    if other.content_hashes is None and (max_side := other.get_downscaled_side()):
        # Only the copies in `other` have a hash, so each possible original is downscaled in the same way.
        has_known_size = np.isin(_encode_sizes(split), _encode_sizes(other))
        candidate_indices = np.flatnonzero(~is_match & has_known_size & (split.image_sizes.max(axis=1) > max_side))
        is_match[candidate_indices] = np.isin(_hash_packed_images(split, candidate_indices, max_side), other_hashes)
    return is_match


def _encode_sizes(split: Split) -> np.ndarray:
    """Return one integer per image that identifies its width and height."""
    widths, heights = split.image_sizes.astype(np.int64).T
    return np.asarray(widths << 32 | heights)


def _hash_packed_images(split: Split, image_indices: np.ndarray, max_side: int | None = None) -> np.ndarray:
    """Hash the packed bytes, after downscaling to `max_side` as release 0.1.0 did."""

    def hash_image(image_index: int) -> bytes:
        data = split.read_image(image_index)
        if max_side and max(verify_image(data).stored_size) > max_side:
            data = encode_image(decode_downscaled(data, max_side, sixteen_bit_rule="high-byte"))
        return hashlib.sha256(data).digest()

    with ThreadPoolExecutor(_READ_THREAD_COUNT) as pool:
        return truncate_digests(pool.map(hash_image, image_indices.tolist()))
