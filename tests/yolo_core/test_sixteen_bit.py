import io

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.datasets import make_noise_image
from yolo_core.images import decode, decode_downscaled
from yolo_core.sixteen_bit import reduce_to_8_bits


def make_bands(*values):
    """Return a gray image with a vertical band of 8 × 8 pixels for each of `values`."""
    return np.tile(np.repeat(np.array(values, np.uint16), 8), (8, 1))


@pytest.mark.parametrize(
    ("values", "expected_values"),
    [
        pytest.param((0, 819, 4095), (0, 51, 255), id="12-bit"),
        pytest.param((29_000, 29_020, 29_100), (0, 51, 255), id="thermal"),
        pytest.param((2560, 25_600, 51_200), (10, 100, 200), id="wide-range"),
        pytest.param((90 * 257, 100 * 257, 110 * 257), (90, 100, 110), id="widened-8-bit"),
        pytest.param((25_600,), (100,), id="constant"),
    ],
)
@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_decode_16_bit_gray_applies_each_rule(values, expected_values, suffix):
    pixels = make_bands(*values)
    data = cv2.imencode(suffix, pixels)[1].tobytes()
    assert (decode(data) == make_bands(*expected_values)[..., None]).all()
    assert (decode(data, sixteen_bit_rule="high-byte") == pixels[..., None] >> 8).all()


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_decode_12_bit_color_uses_one_mapping_for_all_channels(suffix):
    rgb_pixels = np.dstack([make_bands(4095, 0), make_bands(819, 0), make_bands(0, 1638)])
    data = cv2.imencode(suffix, rgb_pixels[..., ::-1])[1].tobytes()
    assert decode(data)[0, ::8].tolist() == [[255, 51, 0], [0, 0, 102]]
    assert (decode(data, sixteen_bit_rule="high-byte") == rgb_pixels >> 8).all()


def test_decode_16_bit_big_endian_image_is_stretched_and_oriented():
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(make_bands(7000, 7100).astype(">u2")).save(buffer, "TIFF", exif=exif)
    assert (decode(buffer.getvalue())[..., 0] == make_bands(0, 255).T).all()


def test_decode_downscaled_16_bit_image_applies_each_rule():
    data = cv2.imencode(".png", make_bands(7000, 7100))[1].tobytes()
    assert decode_downscaled(data, 2)[0, :, 0].tolist() == [0, 255]
    assert decode_downscaled(data, 2, sixteen_bit_rule="high-byte")[0, :, 0].tolist() == [27, 27]


def test_reduce_to_8_bits_with_dead_and_hot_pixels_ignores_them_for_the_range():
    pixels, expected = make_bands(7000, 7020, 7100), make_bands(0, 51, 255)
    pixels[4, 3], pixels[4, 20] = 0, 65_535
    assert (reduce_to_8_bits(pixels, "stretch") == expected).all()


def test_reduce_to_8_bits_with_widened_noise_restores_it():
    expected = make_noise_image(32, 16) // 4
    assert (reduce_to_8_bits(expected.astype(np.uint16) * 257, "stretch") == expected).all()
