"""`python -m pipelines.submit train|pretrain|tune …`: run a command as a Ray job, at RAY_ADDRESS or locally.

Only the source and the settings are uploaded. The job uses the cluster's own credentials.
"""

import logging
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any

import yaml

from pipelines import cli
from pipelines.config.base import DataConfig
from pipelines.config.commands import COMMANDS, Command
from pipelines.config.result import CommandResult
from pipelines.runtime import console, jobs_api, ray_compat
from pipelines.runtime.command import run_as_command
from pipelines.runtime.environment import is_embedded
from pipelines.runtime.redaction import has_credentials, redact_credentials
from pipelines.storage import filesystem
from yolo_core.errors import UserError

_COMMAND_NAMES = {COMMANDS[name].config_type: name for name in ("train", "pretrain", "tune")}
_SOURCE_PATTERNS = ("pipelines/**/*.py", "pipelines/data/preparation/report.html", "yolo_core/**/*.py")
_SETTINGS_FILE_NAME = "settings.yaml"


class JobResult(CommandResult):
    job_id: str
    status: str
    driver_exit_code: int | None

    def format_summary(self) -> str:
        return f"Job {self.job_id} {self.status.lower()}"

    @property
    def exit_code(self) -> int:
        """As in a shell: 128 + N if signal N killed the driver, and 130 if the job was stopped."""
        code = self.driver_exit_code or {"SUCCEEDED": 0, "STOPPED": 130}.get(self.status, 1)
        return code if code >= 0 else 128 - code


@run_as_command
def submit(config: DataConfig) -> JobResult:
    command_name = _COMMAND_NAMES[type(config)]
    settings = _get_job_settings(config)
    if is_embedded():
        from pipelines import local_cluster  # requires the `dev` extra

        with local_cluster.run_local_cluster() as address:
            return _run_job(address, command_name, {"storage": local_cluster.STORAGE_URI} | settings)

    if "storage" not in settings:
        raise UserError("a job's working directory is deleted when it ends; give --storage s3://BUCKET/PREFIX")
    for path in config.data:
        if not filesystem.is_remote(path):
            console.print_status(
                f"{path} is not uploaded. If the head lacks it, `yolo-ray prepare` it into an s3:// --storage."
            )
    return _run_job(os.environ["RAY_ADDRESS"], command_name, settings)


def _get_job_settings(config: DataConfig) -> dict[str, Any]:
    """Return the settings that the flags and the YAML file give, with absolute paths."""
    settings = config.model_dump(mode="json", exclude_unset=True, by_alias=True)
    if config.verbose:
        settings["verbose"] = True
    if tracking_uri := config.tracking_uri:
        if has_credentials(tracking_uri) or redact_credentials(tracking_uri) != tracking_uri:
            raise UserError(
                "--tracking-uri would expose its credentials to everyone who can see the job; "
                "omit it, and set MLFLOW_TRACKING_URI on the cluster's head"
            )
        settings["tracking_uri"] = tracking_uri
    return settings


def _run_job(address: str, command_name: str, settings: dict[str, Any]) -> JobResult:
    client = jobs_api.create_client(address)
    if not console.is_verbose():
        _hide_ray_client_logs()
    job_id = f"{command_name}-{secrets.token_hex(4)}"
    try:
        with tempfile.TemporaryDirectory() as upload_directory:
            _copy_source(Path(upload_directory))
            Path(upload_directory, _SETTINGS_FILE_NAME).write_text(yaml.safe_dump(settings))
            client.submit_job(
                submission_id=job_id,
                entrypoint=f"python -m pipelines {command_name} --config {_SETTINGS_FILE_NAME}",
                runtime_env={"working_dir": upload_directory, "env_vars": dict(ray_compat.JOB_ENVIRONMENT)},
            )
        console.print_status(f"job {job_id} at {address}; Ctrl-C stops it")
        job = jobs_api.follow_job(client, job_id)
    except KeyboardInterrupt:
        console.print_status(f"stopping job {job_id}")
        jobs_api.stop_jobs(client, job_id)
        raise
    if job.status == "FAILED" and job.driver_exit_code is None:  # Ray's own failure, which is not in the job's log
        console.print_status(job.message or "")
    return JobResult(job_id=job_id, status=job.status.value, driver_exit_code=job.driver_exit_code)


def _hide_ray_client_logs() -> None:
    """The client logs each upload and socket. Its loggers set their own level, so this raises the handlers'."""
    for handler in logging.getLogger("ray").handlers:
        handler.setLevel(logging.WARNING)


def _copy_source(destination_directory: Path) -> None:
    source_root = Path(__file__).parents[1]
    for pattern in _SOURCE_PATTERNS:
        for source_path in source_root.glob(pattern):
            destination_path = destination_directory / source_path.relative_to(source_root)
            destination_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, destination_path)


if __name__ == "__main__":
    cli.main(
        {
            name: Command(config_type, "pipelines.submit:submit", decodes_images=False)
            for config_type, name in _COMMAND_NAMES.items()
        }
    )
