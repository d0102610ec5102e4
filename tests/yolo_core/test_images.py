import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tests.support.datasets import make_jpeg, make_noise_image
from yolo_core.images import ImageError, Letterbox, decode, decode_downscaled, encode_image, verify_image

ORANGE = (255, 102, 0)
ORANGE_IMAGE = Image.new("RGB", (32, 16), ORANGE)


def serialize_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_oversized_jpeg():
    """Return a small JPEG whose header declares 15,000 × 15,000 pixels."""
    data = make_jpeg()
    size_offset = data.index(b"\xff\xc0") + 5
    return data[:size_offset] + struct.pack(">HH", 15_000, 15_000) + data[size_offset + 4 :]


@pytest.mark.parametrize(
    ("data", "expected_color"),
    [
        pytest.param(serialize_image(Image.new("L", (32, 16), 77), "JPEG"), (77, 77, 77), id="gray"),
        pytest.param(serialize_image(Image.new("I;16", (32, 16), 77 * 257), "PNG"), (77, 77, 77), id="16-bit"),
        pytest.param(serialize_image(ORANGE_IMAGE.convert("P"), "PNG"), ORANGE, id="palette"),
        pytest.param(serialize_image(ORANGE_IMAGE.convert("RGBA"), "PNG"), ORANGE, id="rgba"),
        pytest.param(serialize_image(ORANGE_IMAGE.convert("CMYK"), "JPEG"), ORANGE, id="cmyk"),
        pytest.param(serialize_image(ORANGE_IMAGE, "WEBP", lossless=True), ORANGE, id="webp"),
        pytest.param(serialize_image(ORANGE_IMAGE, "AVIF", quality=100), ORANGE, id="avif"),
        pytest.param(serialize_image(ORANGE_IMAGE, "JPEG") + b"embedded video", ORANGE, id="trailing-bytes"),
        pytest.param(serialize_image(ORANGE_IMAGE, "JPEG", exif=b"Exif\0\0corrupt"), ORANGE, id="corrupt-exif"),
    ],
)
def test_decode_any_mode_returns_rgb_pixels(data, expected_color):
    pixels = decode(data)
    assert (pixels.shape, pixels.dtype) == ((16, 32, 3), np.uint8)
    assert verify_image(data).oriented_size == (32, 16)
    assert abs(pixels - np.array(expected_color)).max() <= 2


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(10))
def test_orient_box_any_orientation_matches_decoded_pixels(orientation, image_format):
    stored_pixels = np.zeros((32, 64, 3), np.uint8)
    stored_pixels[8:16, 8:32] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = serialize_image(Image.fromarray(stored_pixels), image_format, exif=exif)

    pixels, geometry = decode(data), verify_image(data)

    assert pixels.shape[1::-1] == geometry.oriented_size == ((32, 64) if 5 <= orientation <= 8 else (64, 32))
    if image_format != "TIFF":  # Pillow orients a TIFF while loading it, so its stored geometry is not visible
        assert geometry.orient_box((8, 8, 32, 16)) == Image.fromarray(pixels[..., 0] > 128).getbbox()


def test_decode_downscaled_real_photos_are_oriented(public_data_directory):
    paths = sorted(public_data_directory.glob("exif/*.jpg"))
    reference, *rotated_images = (decode_downscaled(path.read_bytes(), 90) for path in paths)
    assert reference.shape == (90, 60, 3)
    assert [abs(pixels - reference.astype(int)).mean() < 3 for pixels in rotated_images] == [True] * 3


def test_decode_downscaled_keeps_aspect_ratio_and_never_upscales():
    assert decode_downscaled(make_jpeg(1000, 400, orientation=6), 100).shape == (100, 40, 3)
    assert decode_downscaled(make_jpeg(80, 40), 100).shape == (40, 80, 3)


@pytest.mark.parametrize("read_image", [decode, verify_image])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"", "not a JPEG", id="empty"),
        pytest.param(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC", id="heic"),
        pytest.param(serialize_image(ORANGE_IMAGE, "GIF"), "not a JPEG", id="gif"),
        pytest.param(encode_image(make_noise_image(64, 64), "AVIF")[:-500], "corrupt", id="truncated-avif"),
        pytest.param(encode_image(make_noise_image(200, 100))[:-500], "truncated", id="truncated-jpeg"),
        pytest.param(encode_image(make_noise_image(200, 100), "PNG")[:-500], "truncated", id="truncated-png"),
        pytest.param(make_oversized_jpeg(), "over 200 megapixels", id="oversized"),
    ],
)
def test_read_image_invalid_file_raises(read_image, data, message, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(ImageError, match=message):
        read_image(data)


def test_decode_above_pillow_limit_raises_image_error(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ImageError, match="MAX_IMAGE_PIXELS"):
        decode(make_jpeg(100, 50))


def test_letterbox_transforms_pixels_and_boxes_consistently():
    pixels = np.zeros((100, 400, 3), np.uint8)
    pixels[20:60, 100:300] = 255
    boxes = np.array([[100.0, 20, 300, 60]])
    letterbox = Letterbox.fit(400, 100, 200, square=False)

    padded_image, padded_boxes = letterbox.paint(pixels), letterbox.transform_boxes(boxes)

    assert padded_image.shape == (64, 224, 3)
    assert tuple(padded_boxes[0]) == Image.fromarray(padded_image[..., 0] > 200).getbbox()
    assert (letterbox.inverse_transform_boxes(padded_boxes) == boxes).all()


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([32, 416, 608]), st.booleans())
def test_letterbox_any_size_round_trips_boxes(width, height, size, square):
    letterbox = Letterbox.fit(width, height, size, square=square)
    image_box = np.array([[0, 0, width, height]])
    inner_box = image_box * 0.4

    assert max(letterbox.padded_size) == size and min(letterbox.padded_size) % 32 == 0
    np.testing.assert_allclose(letterbox.transform_boxes(image_box)[0], letterbox.content_box, atol=1e-3)
    restored_box = letterbox.inverse_transform_boxes(letterbox.transform_boxes(inner_box))
    np.testing.assert_allclose(restored_box, inner_box, atol=0.05)
