import hashlib
import io
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from pipelines.data.content_hashes import hash_images, match_images
from pipelines.data.dataset import CONTENT_HASH_COLUMN
from pipelines.data.preparation.cache import open_stored_dataset, prepare_dataset
from tests.support.datasets import CAT_BOX, make_voc_xml
from tests.support.preparation import make_voc_files, write_source
from yolo_core.images import decode
from yolo_core.training_images import truncate_digests


def make_png_files(directory, pixel_arrays):
    files = {}
    for number, pixels in enumerate(pixel_arrays):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG")
        files |= {f"{directory}/{number}.png": buffer.getvalue(), f"{directory}/{number}.xml": make_voc_xml(CAT_BOX)}
    return files


def make_mixed_size_files():
    """Of each split's two images, only the first exceeds a `max_side` of 100."""
    generator = np.random.default_rng(0)
    train, val = ([generator.integers(0, 256, (50, width), np.uint8) for width in (200, 100)] for _ in range(2))
    return make_png_files("train", train) | make_png_files("val", val)


def remove_content_hashes(dataset):
    """Leave the index as release 0.1.0 wrote it."""
    index_path = Path(dataset.directory, "index.parquet")
    pq.write_table(pq.read_table(index_path).drop_columns(CONTENT_HASH_COLUMN), index_path)


def test_content_hashes_are_those_of_the_originals(tmp_path):
    files = make_mixed_size_files()
    dataset = prepare_dataset(write_source(tmp_path, files, max_side=100))
    expected = truncate_digests(hashlib.sha256(files[f"train/{number}.png"]).digest() for number in range(2))
    assert dataset.load_split("train").get_downscaled_side() == 100
    assert dataset.get_training_images().content_hashes.tolist() == expected.tolist()


def test_match_images_finds_originals_of_downscaled_copies_without_stored_hashes(tmp_path):
    config = write_source(tmp_path, make_mixed_size_files(), max_side=100)
    dataset = prepare_dataset(config)
    remove_content_hashes(dataset)
    all_images = prepare_dataset(config, split_name="all").load_split("all")
    assert match_images(all_images, dataset.load_split("train")).tolist() == [True, True, False, False]
    assert hash_images(dataset.load_split("val")).tolist() == all_images.content_hashes[2:].tolist()
    assert dataset.get_training_images().dataset_fingerprints == (dataset.manifest.fingerprint,)
    assert dataset.get_sixteen_bit_rule() == "high-byte"


def test_preparing_again_adds_content_hashes_to_the_stored_dataset(tmp_path):
    files = make_voc_files("all", 5)
    config = write_source(tmp_path, files)
    dataset = prepare_dataset(config)
    remove_content_hashes(dataset)
    assert prepare_dataset(write_source(tmp_path, files, "copy")) == dataset
    assert open_stored_dataset(config.storage, dataset.manifest.fingerprint).load_split("val").content_hashes.size
    assert open_stored_dataset(config.storage, "0" * 32) is None


def test_downscaled_copy_of_16_bit_image_has_the_pixels_that_prediction_decodes(tmp_path):
    thermal_pixels = np.tile(np.arange(7000, 7200, dtype=np.uint16), (50, 1))
    files = make_png_files("train", [thermal_pixels]) | make_voc_files("val", 1)
    dataset = prepare_dataset(write_source(tmp_path, files, max_side=100))
    copy_pixels = decode(dataset.load_split("train").read_image(0)).astype(int)
    expected_pixels = decode(files["train/0.png"], sixteen_bit_rule=dataset.get_sixteen_bit_rule())[::2, ::2]
    assert np.ptp(copy_pixels) > 200
    assert np.abs(copy_pixels - expected_pixels).max() <= 4
