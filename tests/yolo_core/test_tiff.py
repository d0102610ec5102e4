import io

import numpy as np
import pytest
from PIL import ExifTags, Image, TiffImagePlugin

from yolo_core.images import ImageError, decode, verify_image

GRAY, RGB = 1, 2


def encode_tiff(pixels, interpretation, **extra_tags):
    """Return an uncompressed TIFF of (height, width, channels) pixels, which Pillow could not write."""
    height, width, channel_count = pixels.shape
    tags = {
        "ImageWidth": width,
        "ImageLength": height,
        "BitsPerSample": (8 * pixels.itemsize,) * channel_count,
        "PhotometricInterpretation": interpretation,
        "SamplesPerPixel": channel_count,
        "StripOffsets": 0,  # Pillow adds the size of the directory
        "StripByteCounts": pixels.nbytes,
        "RowsPerStrip": height,
    }
    if extra_channel_count := channel_count - (3 if interpretation == RGB else 1):
        tags["ExtraSamples"] = (0,) * extra_channel_count
    directory, buffer = TiffImagePlugin.ImageFileDirectory_v2(), io.BytesIO()
    for name, value in (tags | extra_tags).items():
        directory[ExifTags.Base[name]] = value
    directory.save(buffer)
    return buffer.getvalue() + pixels.tobytes()


def encode_pages(first_page, *other_pages, **options):
    buffer = io.BytesIO()
    first_page.save(buffer, "TIFF", save_all=True, append_images=other_pages, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("read_image", [decode, verify_image])
@pytest.mark.parametrize(("interpretation", "channel_count"), [(RGB, 5), (RGB, 6), (GRAY, 4), (GRAY, 13)])
def test_read_image_multispectral_tiff_names_channels(read_image, interpretation, channel_count):
    with pytest.raises(ImageError, match=f"{channel_count} channels"):
        read_image(encode_tiff(np.zeros((8, 8, channel_count), np.uint8), interpretation))


@pytest.mark.parametrize("big_tiff", [False, True])
def test_decode_tiff_with_several_pages_names_channels(big_tiff):
    with pytest.raises(ImageError, match=r"3 pages.*channels"):
        decode(encode_pages(*[Image.new("L", (8, 8)) for _ in range(3)], big_tiff=big_tiff))


def test_decode_tiff_with_preview_page_returns_full_size_page():
    preview = Image.new("L", (4, 4))
    preview.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    assert decode(encode_pages(Image.new("L", (8, 8), 9), preview)).tolist() == [[[9] * 3] * 8] * 8


def test_decode_camera_raw_raises():
    with pytest.raises(ImageError, match="camera raw"):
        decode(encode_tiff(np.zeros((8, 8, 3), np.uint8), RGB, NewSubfileType=1, SubIFDs=8))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("channel_count", [3, 4])
def test_decode_16_bit_color_tiff_matches_8_bit_tiff(orientation, channel_count):
    pixels = np.random.default_rng(0).integers(256, size=(8, 16, channel_count), dtype=np.uint8)
    expected = decode(encode_tiff(pixels, RGB, Orientation=orientation))
    actual = decode(encode_tiff(pixels.astype(np.uint16) * 257, RGB, Orientation=orientation))
    assert actual.tolist() == expected.tolist()


def test_decode_16_bit_planar_tiff_returns_wide_range_and_rejects_narrow_range():
    def encode_planar_tiff(pixels):
        plane_bytes = pixels[..., 0].nbytes
        strips = {"StripOffsets": (0, plane_bytes, 2 * plane_bytes), "StripByteCounts": (plane_bytes,) * 3}
        return encode_tiff(pixels.transpose(2, 0, 1).reshape(pixels.shape), RGB, PlanarConfiguration=2, **strips)

    pixels = np.tile(np.uint16([[10, 20, 30], [240, 230, 220]]).repeat(4, axis=0), (8, 1, 1))
    assert decode(encode_planar_tiff(pixels * 257)).tolist() == pixels.tolist()
    with pytest.raises(ImageError, match="separate planes"):
        decode(encode_planar_tiff(pixels * 16))
