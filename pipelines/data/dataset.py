"""The stored format of a prepared dataset, and its reader.

DIRECTORY/manifest.json   written last; a directory without it is not a dataset
DIRECTORY/index.parquet   one row per image: its byte range, size, ground truth and content hash
DIRECTORY/packs/*         concatenated encoded images

The fingerprint hashes the manifest's JSON and the index's columns in order. Renaming or reordering a field of
`Manifest`, `SplitCounts` or `INDEX_SCHEMA` changes it, and existing runs then refuse to resume. The content hashes are
an optional column outside the fingerprint: release 0.1.0 neither writes nor reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from pipelines.data.versioned_json import read_versioned_json
from pipelines.storage import filesystem
from yolo_core.datasets.splits import ALL_SPLITS
from yolo_core.errors import UserError
from yolo_core.images import SixteenBitRule, verify_image
from yolo_core.numpy_box_ops import box_size
from yolo_core.structures import GroundTruth
from yolo_core.training_images import TrainingImages

FORMAT_VERSION = 1
MANIFEST_FILE_NAME = "manifest.json"
INDEX_FILE_NAME = "index.parquet"
INDEX_SCHEMA = pa.schema(
    {
        "split": pa.string(),
        "name": pa.string(),  # the image path relative to the root of its source
        "source_id": pa.string(),  # the COCO image id as JSON, or null
        "pack": pa.string(),  # relative to the dataset directory
        "offset": pa.int64(),
        "length": pa.int64(),
        "width": pa.int32(),  # of the EXIF-oriented original, even if the pack contains a downscaled copy
        "height": pa.int32(),
        "boxes": pa.list_(pa.float32()),  # flattened x1, y1, x2, y2, in pixels of that original
        "labels": pa.list_(pa.int32()),
        "crowd": pa.list_(pa.bool_()),
        "difficult": pa.list_(pa.bool_()),
        "areas": pa.list_(pa.float32()),
    }
)
CONTENT_HASH_COLUMN = "content_hash"


class SplitCounts(BaseModel, extra="forbid"):
    images: int
    boxes: int
    background: int
    """The number of images without a box."""
    rejected: int
    """The number of excluded images. They are not counted in `images`."""


class Manifest(BaseModel, extra="forbid"):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    """32 hex digits that depend only on the content."""
    classes: list[str]
    category_ids: list[int] | None = None
    """The COCO category id of each class, if the source was COCO."""
    splits: dict[str, SplitCounts]


class ByteRange(NamedTuple):
    """The location of one encoded image."""

    pack_uri: str
    offset: int
    length: int

    def read(self) -> bytes:
        return filesystem.read_range(self.pack_uri, self.offset, self.length)


class Split:
    """The labels and byte ranges of one split, by image index. Images are read on demand."""

    def __init__(self, dataset_directory: str, index: pa.Table) -> None:
        self.dataset_directory = dataset_directory
        self.index = index.combine_chunks()
        self.image_sizes = np.stack([index["width"].to_numpy(), index["height"].to_numpy()], axis=1)
        """(images, 2) int32: the width and height of each EXIF-oriented original."""
        self.box_counts = pc.list_value_length(index["labels"]).to_numpy()
        """(images,) int32."""
        self._box_offsets = np.concatenate([[0], self.box_counts.cumsum()])
        columns = {field.name: pc.list_flatten(index[field.name]).to_numpy() for field in fields(GroundTruth)}
        columns["boxes"] = columns["boxes"].reshape(-1, 4)
        self.all_ground_truth = GroundTruth(**columns)
        """The boxes of all images, concatenated in order."""
        has_hashes = CONTENT_HASH_COLUMN in index.column_names
        self.content_hashes: np.ndarray | None = index[CONTENT_HASH_COLUMN].to_numpy() if has_hashes else None
        """(images,) int64: the hash of each original file. None if release 0.1.0 prepared the dataset."""

    def __len__(self) -> int:
        return len(self.image_sizes)

    @property
    def image_names(self) -> list[str]:
        return list(self.index["name"].to_pylist())

    def get_ground_truth(self, image_index: int) -> GroundTruth:
        rows = slice(self._box_offsets[image_index], self._box_offsets[image_index + 1])
        return self.all_ground_truth.select_rows(rows)

    def get_byte_ranges(self, image_indices: Sequence[int] | np.ndarray) -> list[ByteRange]:
        rows = self.index.select(["pack", "offset", "length"]).take(pa.array(image_indices, pa.int64())).to_pylist()
        return [ByteRange(f"{self.dataset_directory}/{row['pack']}", row["offset"], row["length"]) for row in rows]

    def read_image(self, image_index: int) -> bytes:
        """Return the encoded image, which may be a downscaled copy of the original."""
        return self.get_byte_ranges([image_index])[0].read()

    def get_downscaled_side(self) -> int | None:
        """Return the longer side of the downscaled copies in a train split, or None if it has only originals."""
        longer_sides = self.image_sizes.max(axis=1)
        largest_image = self.read_image(int(longer_sides.argmax()))
        packed_side = max(verify_image(largest_image).stored_size)
        return packed_side if packed_side < longer_sides.max() else None

    def get_box_sizes(self, image_size: int) -> np.ndarray:
        """Return the (n, 2) width and height of the non-crowd boxes, with each longer side scaled to `image_size`."""
        image_scales = image_size / self.image_sizes.max(axis=1)
        box_scales = np.repeat(image_scales, self.box_counts)
        scaled_sizes = box_size(self.all_ground_truth.boxes) * box_scales[:, None]
        return scaled_sizes[~self.all_ground_truth.crowd]


@dataclass(frozen=True)
class PreparedDataset:
    directory: str
    manifest: Manifest

    @classmethod
    def open(cls, directory: str) -> Self:
        return cls(directory, read_versioned_json(f"{directory}/{MANIFEST_FILE_NAME}", Manifest, FORMAT_VERSION))

    def load_split(self, name: str) -> Split:
        """Load one split or, for `ALL_SPLITS`, one copy of every image."""
        if name not in (*self.manifest.splits, ALL_SPLITS):
            raise UserError(f"the dataset has no split {name!r}; it has {', '.join(self.manifest.splits)}")
        index_file = pa.BufferReader(filesystem.read_bytes(f"{self.directory}/{INDEX_FILE_NAME}"))
        if name != ALL_SPLITS:
            return Split(self.directory, pq.read_table(index_file, filters=[("split", "=", name)]))
        index = pq.read_table(index_file)
        if CONTENT_HASH_COLUMN in index.column_names:
            _, first_indices = np.unique(index[CONTENT_HASH_COLUMN].to_numpy(), return_index=True)
            index = index.take(np.sort(first_indices))
        return Split(self.directory, index)

    def get_training_images(self) -> TrainingImages:
        """Return the record of the train split that a model stores."""
        content_hashes = self.load_split("train").content_hashes
        if content_hashes is None:
            return TrainingImages(dataset_fingerprints=(self.manifest.fingerprint,))
        return TrainingImages(content_hashes)

    def get_sixteen_bit_rule(self) -> SixteenBitRule:
        """Return the rule that made the 8-bit downscaled copies, which a model that trains on them must share."""
        train_split = self.load_split("train")
        is_from_first_release = train_split.content_hashes is None
        return "high-byte" if is_from_first_release and train_split.get_downscaled_side() else "stretch"
