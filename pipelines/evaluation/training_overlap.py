"""Finding the images of an evaluated split that a model was trained on.

A model records the content hashes of its training images. Format version 1 recorded only the fingerprint of the
prepared dataset, so for those models the images are compared with that dataset's train split.
"""

import re
from collections.abc import Mapping

import numpy as np

from pipelines.config.inference import ScoringConfig
from pipelines.data.content_hashes import hash_images, match_images
from pipelines.data.dataset import PreparedDataset, Split
from pipelines.data.preparation.cache import open_if_prepared, open_stored_dataset, prepare_dataset
from pipelines.data.preparation.sources import list_source
from pipelines.runtime import console
from yolo_core.errors import UserError
from yolo_core.images import IMAGE_SUFFIXES
from yolo_core.model_file import ModelFile

_PATH_IN_STORAGE = re.compile(r"(?P<storage>(/|s3://).+)/(train|pretrain|tune)/.+")
_MAX_ADDITIONAL_IMAGES = 4096  # preparing more than this just to compare a fingerprint would dominate the evaluation


def find_training_images(split: Split, model_files: Mapping[str, ModelFile], config: ScoringConfig) -> np.ndarray:
    """Return (images,) bool: whether any of the models, given by URI, or an ancestor of one trained on each image."""
    content_hashes = hash_images(split)
    is_training_image = np.zeros(len(split), bool)
    for model_uri, model_file in model_files.items():
        is_training_image |= np.isin(content_hashes, model_file.training_images.content_hashes)
        for fingerprint in model_file.training_images.dataset_fingerprints:
            if dataset := _find_dataset(fingerprint, model_uri, config, len(split)):
                is_training_image |= match_images(split, dataset.load_split("train"))
            else:
                console.print_status(
                    f"{model_uri} has no record of its images from the dataset {fingerprint}, so they cannot be left "
                    f"out. If --data shares images with it, restore {config.storage}/prepared/{fingerprint}."
                )
    return is_training_image


def _find_dataset(fingerprint: str, model_uri: str, config: ScoringConfig, image_count: int) -> PreparedDataset | None:
    """Look in --storage, then in the storage that contains the model, and then at --data itself."""
    if dataset := open_stored_dataset(config.storage, fingerprint):
        return dataset
    path_match = _PATH_IN_STORAGE.fullmatch(model_uri)
    if path_match and (dataset := open_stored_dataset(path_match["storage"], fingerprint)):
        return dataset
    dataset = open_if_prepared(config) or _prepare_for_training(config, image_count)
    return dataset if dataset and dataset.manifest.fingerprint == fingerprint else None


def _prepare_for_training(config: ScoringConfig, evaluated_image_count: int) -> PreparedDataset | None:
    """Prepare --data as `train` does, with the same holdout rule, unless it has a large split that is not evaluated."""
    paths = (entry.path for source in config.data for entry in list_source(source, config).entries)
    source_image_count = sum(path.lower().endswith(IMAGE_SUFFIXES) for path in paths)
    if source_image_count > evaluated_image_count + _MAX_ADDITIONAL_IMAGES:
        return None
    try:
        return prepare_dataset(config)
    except UserError:  # `train` refuses this dataset
        return None
