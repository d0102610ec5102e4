"""Detection of TIFF files that hold more than one RGB image, of which Pillow would silently read a part."""

import io
from collections.abc import Iterator
from typing import Any

from PIL import ExifTags, TiffImagePlugin

_MAX_CHANNEL_COUNT = 4
_MAX_GRAY_CHANNEL_COUNT = 2  # with alpha
_GRAY_INTERPRETATIONS = (0, 1)
_PREVIEW_OR_MASK_FLAGS = 0b101
_BIG_TIFF_VERSION = 43


def validate_tiff_layout(data: bytes) -> None:
    """Raise ValueError unless a TIFF file has one gray or color page. Previews and masks may follow it."""
    directories = [tags for tags in _read_directories(data) if ExifTags.Base.ImageWidth in tags]
    if not directories:
        return  # corrupt, which the decoder reports
    pages = [tags for tags in directories if not tags.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK_FLAGS]
    if len(pages) > 1:
        raise ValueError(f"the TIFF has {len(pages)} pages; save up to 3 of its channels or pages as one RGB image")
    if ExifTags.Base.SubIFDs in directories[0] and not pages:
        raise ValueError("the file is a camera raw, of which only the preview is readable; convert it to JPEG or PNG")

    channel_count = directories[0].get(ExifTags.Base.SamplesPerPixel, 1)
    is_gray = directories[0].get(ExifTags.Base.PhotometricInterpretation) in _GRAY_INTERPRETATIONS
    if channel_count > (_MAX_GRAY_CHANNEL_COUNT if is_gray else _MAX_CHANNEL_COUNT):
        raise ValueError(
            f"the TIFF has {channel_count} channels that are not RGB; save up to 3 of them as an RGB image"
        )


def _read_directories(data: bytes) -> Iterator[dict[int, Any]]:
    """Yield the tags of each image file directory."""
    directory = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if _BIG_TIFF_VERSION in data[2:4] else 8])
    file = io.BytesIO(data)
    visited_offsets = set()
    while 0 < directory.next < len(data) and directory.next not in visited_offsets:
        visited_offsets.add(directory.next)
        file.seek(directory.next)
        directory.load(file)
        yield dict(directory)
