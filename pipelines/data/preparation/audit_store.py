"""Store audits under STORAGE/audits/KEY, as audit.json and report.html.

Issues name source files, so an audit is keyed by those files and by the code that reads them. It is stored
apart from the dataset, which is keyed by its content. An existing audit.json therefore also serves as the cache entry
that maps the files to their dataset.
"""

import functools
import hashlib
import json
from pathlib import Path

import yolo_core
from pipelines.config.base import DataConfig
from pipelines.data.dataset import FORMAT_VERSION, MANIFEST_FILE_NAME, PreparedDataset
from pipelines.data.preparation.result import PrepareResult
from pipelines.data.versioned_json import read_versioned_json
from pipelines.storage import filesystem
from yolo_core.datasets.issues import DatasetIssue
from yolo_core.errors import UserError

AUDIT_FORMAT_VERSION = 1
_AUDIT_FILE_NAME = "audit.json"
_KEY_SETTINGS = {"data", "images", "max_side", "storage", "train_on", "validate_on", "val_share"}


class _AuditFile(PrepareResult, extra="forbid"):
    format_version: int = AUDIT_FORMAT_VERSION


def get_audit_directory(config: DataConfig, *key_values: object) -> str:
    """Return the directory for the data settings of `config` and the JSON-serializable `key_values`."""
    settings = config.model_dump(include=_KEY_SETTINGS)
    key = json.dumps([_hash_preparation_code(), FORMAT_VERSION, settings, *key_values], sort_keys=True)
    return f"{config.storage}/audits/{hashlib.sha256(key.encode()).hexdigest()[:16]}"


def read_audit(audit_directory: str) -> PrepareResult | None:
    """Return None if there is no valid audit, or if its dataset has been deleted."""
    uri = f"{audit_directory}/{_AUDIT_FILE_NAME}"
    if not filesystem.path_exists(uri):
        return None
    try:
        audit_file = read_versioned_json(uri, _AuditFile, AUDIT_FORMAT_VERSION)
    except UserError:
        return None
    if not filesystem.path_exists(f"{audit_file.dataset}/{MANIFEST_FILE_NAME}"):
        return None
    return PrepareResult(**{name: getattr(audit_file, name) for name in PrepareResult.model_fields})


def write_audit(audit_directory: str, dataset: PreparedDataset, issues: list[DatasetIssue]) -> PrepareResult:
    """Write the report and then audit.json, so that a cached audit always has its report."""
    from pipelines.data.preparation.report import render_report  # a cache hit does not import jinja2

    result = PrepareResult(
        dataset=dataset.directory,
        fingerprint=dataset.manifest.fingerprint,
        classes=dataset.manifest.classes,
        splits=dataset.manifest.splits,
        findings=issues,
        report=f"{audit_directory}/report.html",
    )
    filesystem.write_bytes(result.report, render_report(dataset, issues).encode())
    audit_json = _AuditFile(**dict(result)).model_dump_json()
    filesystem.write_bytes(f"{audit_directory}/{_AUDIT_FILE_NAME}", audit_json.encode())
    return result


@functools.cache
def _hash_preparation_code() -> str:
    """Hash the source code that decides which dataset and issues the same files give."""
    core_directory = Path(yolo_core.__file__).parent  # its top-level modules decode images and parse YAML
    paths = [
        *core_directory.glob("*.py"),
        *core_directory.glob("datasets/**/*.py"),
        *Path(__file__).parent.glob("*.py"),
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
