"""Image decoding, resizing and letterboxing. This module must not import torch, so that decoding tasks start fast.

Pixels are (height, width, 3) uint8 RGB arrays, and sizes are (width, height). An *oriented* image has its EXIF
orientation applied.
"""

import contextlib
import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from yolo_core.sixteen_bit import MIN_WIDE_RANGE, SixteenBitRule, reduce_to_8_bits
from yolo_core.tiff import validate_tiff_layout

JPEG_SUFFIXES = (".jfif", ".jpe", ".jpeg", ".jpg")
IMAGE_SUFFIXES = (".avif", ".bmp", *JPEG_SUFFIXES, ".mpo", ".png", ".tif", ".tiff", ".webp")
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".gif", ".jxl", ".jp2", ".j2k", ".jpx", ".tga", ".pcx", ".psd", ".qoi"),
    *(".pbm", ".pgm", ".pnm", ".ppm", ".dcm", ".exr", ".fits"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
)
"""Image types that `decode` rejects. They are listed with the images, so that each is reported by name."""
MAX_PIXELS = 200_000_000
PADDING_VALUE = 128
MAX_STRIDE = 32
"""The stride of the coarsest output level. Both sides of a network's input are multiples of it."""

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
_HEIC_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1")
_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_SEPARATE_PLANES = 2
_IDENTITY_ORIENTATION = 1
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(ValueError):
    """The data is not a complete image in a supported format."""


class ImageGeometry(NamedTuple):
    """The size and orientation of an image as its file stores it."""

    stored_size: tuple[int, int]
    orientation: int
    """The EXIF orientation, from 1 to 8. A missing or invalid value is read as 1, the identity."""

    @property
    def is_transposed(self) -> bool:
        return self.orientation > 4

    @property
    def oriented_size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if self.is_transposed else self.stored_size

    def orient_box(self, box: tuple[float, float, float, float]) -> tuple[float, float, float, float]:
        """Map x1, y1, x2, y2 from pixels of the stored image to pixels of the oriented image."""
        x1, y1, x2, y2 = box
        width, height = self.oriented_size
        if self.is_transposed:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if self.orientation in (2, 3, 6, 7):
            x1, x2 = width - x2, width - x1
        if self.orientation in (3, 4, 7, 8):
            y1, y2 = height - y2, height - y1
        return x1, y1, x2, y2


def configure_image_libraries() -> None:
    """Change process-wide state of Pillow and OpenCV. Call this only from the entry point of a process that we own."""
    Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS still applies
    cv2.setNumThreads(0)  # callers already process several images in parallel


def decode(data: bytes, min_side: int | None = None, *, sixteen_bit_rule: SixteenBitRule = "stretch") -> np.ndarray:
    """Return the oriented pixels of an image file. Raises ImageError.

    With `min_side`, a JPEG may be decoded at a reduced size, which is much faster. The reduction never takes its longer
    side below `min_side`.
    """
    image, geometry = _load_image(data, min_side, sixteen_bit_rule)
    return _to_oriented_pixels(image, geometry.orientation, sixteen_bit_rule)


def convert_pillow_image(image: Image.Image, sixteen_bit_rule: SixteenBitRule) -> np.ndarray:
    """Return the oriented pixels of an image that the caller opened. Raises ImageError."""
    with _raise_as_image_error():
        _validate_header(image)
        image.load()
        return _to_oriented_pixels(image, _read_orientation(image), sixteen_bit_rule)


def decode_downscaled(data: bytes, max_side: int, *, sixteen_bit_rule: SixteenBitRule = "stretch") -> np.ndarray:
    """Return the oriented pixels of an image file, downscaled if the longer side exceeds `max_side`."""
    pixels = decode(data, min_side=max_side, sixteen_bit_rule=sixteen_bit_rule)
    scale = min(1, max_side / max(pixels.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    return resize_image(pixels, width, height)


def verify_image(data: bytes) -> ImageGeometry:
    """Return an image file's geometry, or raise ImageError if `decode` would. JPEGs are decoded at minimum size."""
    _, geometry = _load_image(data, min_side=1, sixteen_bit_rule="stretch")
    return geometry


def encode_image(pixels: np.ndarray, image_format: str = "JPEG", quality: int = 92) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, quality=quality)
    return buffer.getvalue()


def resize_image(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    # Bilinear interpolation aliases when it downscales by more than 2. Area averaging does not, but is slower.
    interpolation = cv2.INTER_AREA if 2 * width < pixels.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=interpolation)


def _load_image(
    data: bytes, min_side: int | None, sixteen_bit_rule: SixteenBitRule
) -> tuple[Image.Image, ImageGeometry]:
    with _raise_as_image_error():
        image = _open_image(data)
        _validate_header(image)
        width, height = image.size
        if min_side:
            image.draft(None, (min_side, 1) if width > height else (1, min_side))
        image.load()
        geometry = ImageGeometry((width, height), _read_orientation(image))
        if sixteen_bit_rule != "high-byte" and _has_16_bit_color(image, data):  # Pillow keeps only the high byte
            return Image.fromarray(reduce_to_8_bits(_decode_16_bit_color(image, data), sixteen_bit_rule)), geometry
    return image, geometry


@contextlib.contextmanager
def _raise_as_image_error() -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(f"{error} Downscale the image, or raise PIL.Image.MAX_IMAGE_PIXELS") from error
    except (OSError, SyntaxError, ValueError, TypeError, RuntimeError, struct.error) as error:
        raise ImageError(str(error)) from error


def _open_image(data: bytes) -> Image.Image:
    if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        validate_tiff_layout(data)
    try:
        return Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    except Image.UnidentifiedImageError:
        if data.startswith(_HEIC_SIGNATURES, 4):
            raise ValueError("HEIC images are not supported; convert the file to JPEG or PNG") from None
        raise ValueError("not a JPEG, PNG, WebP, AVIF, BMP or TIFF image, or its header is corrupt") from None


def _validate_header(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} is over {MAX_PIXELS // 10**6} megapixels")
    if image.mode in ("I", "F"):
        raise ValueError("signed or 32-bit pixels have no defined value range; save the image with 8 or 16 bits")


def _has_16_bit_color(image: Image.Image, data: bytes) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2[ExifTags.Base.BitsPerSample]
    return image.format == "PNG" and data[_PNG_BIT_DEPTH_OFFSET] == 16


def _decode_16_bit_color(image: Image.Image, data: bytes) -> np.ndarray:
    """Return (height, width, 3) uint16 RGB pixels, in the same orientation as Pillow's."""
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.PlanarConfiguration) == _TIFF_SEPARATE_PLANES:
        high_bytes = np.asarray(image.convert("RGB")).astype(np.uint16) << 8  # OpenCV misreads this layout
        if np.ptp(high_bytes) < MIN_WIDE_RANGE:
            raise ValueError("16-bit channels in separate planes cannot be stretched; save the TIFF interleaved")
        return high_bytes
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise ValueError("its 16-bit pixels are corrupt or truncated")
    return pixels


def _to_oriented_pixels(image: Image.Image, orientation: int, sixteen_bit_rule: SixteenBitRule) -> np.ndarray:
    if orientation != _IDENTITY_ORIENTATION:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
    if image.mode.startswith("I;16"):  # convert() would clip 16-bit values at 255
        image = Image.fromarray(reduce_to_8_bits(np.asarray(image), sixteen_bit_rule))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _read_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (OSError, SyntaxError, ValueError, struct.error):  # the pixels are usable even if the metadata is corrupt
        return _IDENTITY_ORIENTATION
    return int(orientation) if orientation in _EXIF_TRANSPOSES else _IDENTITY_ORIENTATION


@dataclass(frozen=True)
class Letterbox:
    """The mapping from an oriented image to a network's input: resize with the same aspect ratio, center and pad."""

    original_size: tuple[int, int]
    resized_size: tuple[int, int]
    padded_size: tuple[int, int]

    @classmethod
    def fit(cls, width: int, height: int, size: int, *, square: bool) -> Self:
        """Resize the longer side to `size`. Pad the other to `size` if `square`, else to a multiple of `MAX_STRIDE`."""
        resized_width, resized_height = (max(1, round(side * size / max(width, height))) for side in (width, height))
        padded_size = (
            (size, size) if square else (_round_up_to_stride(resized_width), _round_up_to_stride(resized_height))
        )
        return cls((width, height), (resized_width, resized_height), padded_size)

    @property
    def content_box(self) -> tuple[int, int, int, int]:
        """The x1, y1, x2, y2 of the resized image within the padded image."""
        width, height = self.resized_size
        padded_width, padded_height = self.padded_size
        left, top = (padded_width - width) // 2, (padded_height - height) // 2
        return left, top, left + width, top + height

    def paint(self, pixels: np.ndarray) -> np.ndarray:
        """Return the padded image. `pixels` is the original image, or a downscaled copy of it."""
        x1, y1, x2, y2 = self.content_box
        padded_width, padded_height = self.padded_size
        padded_image = np.full((padded_height, padded_width, 3), PADDING_VALUE, np.uint8)
        padded_image[y1:y2, x1:x2] = resize_image(pixels, *self.resized_size)
        return padded_image

    def transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Map (n, 4) xyxy boxes from the original image to the padded image, as float32."""
        resized_boxes = boxes * _repeat_for_corners(self.resized_size) / _repeat_for_corners(self.original_size)
        return (resized_boxes + _repeat_for_corners(self.content_box[:2])).astype(np.float32)

    def inverse_transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Map (n, 4) xyxy boxes from the padded image to the original image and clip them to it, as float32."""
        original_extent = _repeat_for_corners(self.original_size)
        resized_boxes = boxes - _repeat_for_corners(self.content_box[:2])
        original_boxes = resized_boxes * original_extent / _repeat_for_corners(self.resized_size)
        return original_boxes.clip(0, original_extent).astype(np.float32)


def _round_up_to_stride(length: int) -> int:
    return length + -length % MAX_STRIDE


def _repeat_for_corners(xy: tuple[int, int]) -> np.ndarray:
    """Return x, y, x, y, which broadcasts against xyxy boxes."""
    return np.array([*xy, *xy])
