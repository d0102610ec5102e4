"""`prepare`: validate a dataset, pack it, and report its problems."""

from pipelines.config.base import DataConfig
from pipelines.data.preparation.audit_store import get_audit_directory, write_audit
from pipelines.data.preparation.cache import open_if_prepared, prepare_sources
from pipelines.data.preparation.result import PrepareResult
from pipelines.runtime.command import run_as_command
from pipelines.storage import filesystem


@run_as_command
def prepare(config: DataConfig) -> PrepareResult:
    """Prepare `config.data` for training, and return its audit. An already prepared dataset only gets a report."""
    dataset = open_if_prepared(config)
    if dataset is None:
        return prepare_sources(config)
    filesystem.check_writable(config.storage)
    audit_directory = get_audit_directory(config, dataset.directory, dataset.manifest.fingerprint)
    return write_audit(audit_directory, dataset, issues=[])
