"""The entry points of dataset preparation. Sources that have not changed since their audit are listed, not read."""

from collections.abc import Sequence

from pipelines.config.base import DataConfig
from pipelines.data.dataset import INDEX_FILE_NAME, MANIFEST_FILE_NAME, PreparedDataset
from pipelines.data.preparation.audit_store import get_audit_directory, read_audit, write_audit
from pipelines.data.preparation.result import PrepareResult
from pipelines.data.preparation.source_reader import SourceReader
from pipelines.data.preparation.sources import SourceListing, list_source, open_sources
from pipelines.runtime import console
from pipelines.storage import filesystem
from yolo_core.datasets.audit import validate_box_flags
from yolo_core.datasets.formats import detect_formats, read_dataset
from yolo_core.datasets.formats.image_folder import read_image_folder
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.errors import RunError, UserError

_MAX_PREFLIGHT_FILES = 20_000


def prepare_dataset(config: DataConfig, *, split_name: str | None = None) -> PreparedDataset:
    """Return a detection dataset with train and val. Ray is used only if there are many images to pack.

    For evaluation, `split_name` selects the only split to prepare, and its images are not downscaled: train is what
    training uses, and all is one copy of every image. A source with one split or none supplies all its images as val.
    """
    dataset = open_if_prepared(config)
    if dataset is None:
        return _report_and_open(prepare_sources(config, split_name=split_name))
    if split_name is None:  # release 0.1.0 prepared datasets without this check
        for name in ("train", "val"):
            ground_truth = dataset.load_split(name).all_ground_truth
            validate_box_flags(name, ground_truth.crowd, ground_truth.difficult)
    return dataset


def prepare_classification_dataset(config: DataConfig) -> PreparedDataset:
    """Return a dataset with train and val from one directory per class. Each image has one box that covers it."""
    return open_if_prepared(config) or _report_and_open(prepare_sources(config, is_classification=True))


def validate_sources(config: DataConfig, *, is_classification: bool = False) -> None:
    """Raise UserError for a wrong path or an unknown format, in a time that does not grow with the dataset."""
    if open_if_prepared(config):
        return
    for source_path in config.data:
        listing = list_source(source_path, config, max_files=_MAX_PREFLIGHT_FILES)
        if listing.has_archive or len(listing.entries) >= _MAX_PREFLIGHT_FILES:
            continue  # the labels may be in the part that was not listed
        file_index = listing.create_file_index(SourceReader())
        if is_classification:
            read_image_folder(file_index)
        else:
            detect_formats(file_index, source_path)


def open_if_prepared(config: DataConfig) -> PreparedDataset | None:
    """Open `config.data` if it is the directory of a prepared dataset."""
    for path in config.data:
        if filesystem.is_input_file(path, "--data"):
            continue
        if all(filesystem.path_exists(f"{path}/{name}") for name in (MANIFEST_FILE_NAME, INDEX_FILE_NAME)):
            if len(config.data) > 1:
                raise UserError(f"{path} is already prepared and cannot be merged; pass its source instead")
            return PreparedDataset.open(path)
    return None


def open_stored_dataset(storage_root: str, fingerprint: str) -> PreparedDataset | None:
    """Open the dataset with `fingerprint` in `storage_root`, if it is there."""
    directory = f"{storage_root}/prepared/{fingerprint}"
    return PreparedDataset.open(directory) if filesystem.path_exists(f"{directory}/{MANIFEST_FILE_NAME}") else None


def prepare_sources(
    config: DataConfig, *, split_name: str | None = None, is_classification: bool = False
) -> PrepareResult:
    """Return the cached audit of the sources `config.data`, or build their dataset and audit it."""
    listings = [list_source(source_path, config) for source_path in config.data]
    change_tokens = [listing.compute_change_token() for listing in listings]
    audit_directory = get_audit_directory(config, split_name, is_classification, *change_tokens)
    if cached_result := read_audit(audit_directory):
        return cached_result
    try:
        with open_sources(listings, config.storage) as (opened_listings, reader):
            dataset, issues = _read_and_build(opened_listings, reader, config, split_name, is_classification)
        return write_audit(audit_directory, dataset, issues)
    except OSError as error:
        raise RunError(f"dataset preparation failed: {error}\nFix the cause and run the command again.") from error


def _read_and_build(
    listings: Sequence[SourceListing],
    reader: SourceReader,
    config: DataConfig,
    split_name: str | None,
    is_classification: bool,
) -> tuple[PreparedDataset, list[DatasetIssue]]:
    from pipelines.data.preparation.build import build_dataset  # a cache hit does not import joblib

    file_indexes = [listing.create_file_index(reader) for listing in listings]
    if is_classification:
        sources = [read_image_folder(file_index) for file_index in file_indexes]
    else:
        # With --train-on, train may need several source splits, so only val and test let a reader skip files.
        source_split = {"val": config.validate_on, "test": "test"}.get(split_name or "")
        sources = [
            read_dataset(file_index, listing.source_path, source_split)
            for file_index, listing in zip(file_indexes, listings, strict=True)
        ]
    filesystem.check_writable(config.storage)
    file_sizes = {path: size for file_index in file_indexes for path, size in file_index.file_sizes.items()}
    return build_dataset(sources, file_sizes, reader, config, split_name, is_classification=is_classification)


def _report_and_open(result: PrepareResult) -> PreparedDataset:
    console.print_status(result.format_status())
    return PreparedDataset.open(result.dataset)
