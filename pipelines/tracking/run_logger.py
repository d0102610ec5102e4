"""Logging to an MLflow run through a queue, so that a slow or unreachable server never delays or fails training."""

import contextlib
import io
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import tenacity
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param
from mlflow.exceptions import MlflowException

from pipelines.runtime import console
from pipelines.runtime.redaction import redact_credentials
from pipelines.storage import filesystem
from pipelines.tracking.client import CONNECTION_ERRORS, is_transient_error
from yolo_core.errors import RunError

_RUN_KEY_TAG = "yolo_ray.key"
_MAX_PARAMETER_LENGTH = 6000
_MAX_DATASET_NAME_LENGTH = 500
_CLOSE_TIMEOUT_SECONDS = 15
_RETRY_WAIT = tenacity.wait_exponential(0.5, max=5)


class RunLogger:
    """Writes to one MLflow run. Requests execute in order on a background thread, which retries during an outage.

    The run tagged with `run_key` is reused if it exists, so a resumed job continues its MLflow run.
    Only `run_id`, `call_and_wait`, `flush` and `close` block.
    """

    def __init__(
        self,
        client: MlflowClient,
        experiment_id: str,
        run_key: str,
        run_name: str,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self.client = client
        self.experiment_id = experiment_id
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._retry_deadline = math.inf
        self._outage_error: Exception | None = None
        self._logged_points: set[tuple[str, int]] = set()  # (metric name, step)
        self._run_id = self._enqueue(lambda: self._get_or_create_run(run_key, run_name, dict(tags or {})))

    @property
    def run_id(self) -> str:
        return self._run_id.result()

    def log_parameters(self, parameters: Mapping[str, object]) -> None:
        """Log the parameters that the run does not have yet. MLflow rejects a change to an existing one."""

        def log_new_parameters() -> None:
            new_names = parameters.keys() - self.client.get_run(self.run_id).data.params.keys()
            new_parameters = [Param(name, str(parameters[name])[:_MAX_PARAMETER_LENGTH]) for name in new_names]
            self.client.log_batch(self.run_id, params=new_parameters)

        self._enqueue(log_new_parameters)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log `metrics` at `step`. A step that is repeated after a restart keeps its first values."""
        timestamp_ms = round(time.time() * 1000)

        def log_new_metrics() -> None:
            new_metrics = [
                Metric(name, value, timestamp_ms, step)
                for name, value in metrics.items()
                if (name, step) not in self._logged_points
            ]
            if new_metrics:
                self.client.log_batch(self.run_id, metrics=new_metrics)
            self._logged_points.update((name, step) for name in metrics)

        self._enqueue(log_new_metrics)

    def log_dataset(self, dataset_directory: str, fingerprint: str, source_uris: Sequence[str]) -> None:
        """Log a prepared dataset as the run's input, named after the last path component of each source."""
        name = "+".join(uri.rpartition("/")[2] for uri in source_uris)
        dataset = Dataset(
            name=name[:_MAX_DATASET_NAME_LENGTH],
            digest=fingerprint,
            source_type="s3" if filesystem.is_remote(dataset_directory) else "local",
            source=json.dumps({"uri": dataset_directory}),
        )
        self._enqueue(lambda: self.client.log_inputs(self.run_id, [DatasetInput(dataset, [])]))
        self.set_tag("dataset_fingerprint", fingerprint)

    def log_file(self, artifact_path: str, data: bytes) -> None:
        self._enqueue(lambda: self.client.log_stream(self.run_id, io.BytesIO(data), artifact_path))

    def set_tag(self, name: str, value: str) -> None:
        self._enqueue(lambda: self.client.set_tag(self.run_id, name, value))

    def mark_running(self) -> None:
        """Set the status of a previously terminated run back to RUNNING."""
        self._enqueue(lambda: self.client.update_run(self.run_id, "RUNNING"))

    def set_final_status(self, status: str) -> None:
        """Terminate the run with `status`: FINISHED, FAILED or KILLED."""

        def terminate_run() -> None:
            if self.client.get_run(self.run_id).info.status != status:  # terminating again would move the end time
                self.client.set_terminated(self.run_id, status)

        self._enqueue(terminate_run)

    @contextlib.contextmanager
    def manage_run_status(self, timeout_minutes: float) -> Iterator[None]:
        """Set the final status according to how the block exits, then close the logger.

        After a normal exit, wait up to `timeout_minutes` for the queued requests.
        """
        try:
            yield
        except Exception:
            self.set_final_status("FAILED")
            raise
        except BaseException:  # on Ctrl-C, Ray Train raises SystemExit with code 0
            self.set_final_status("KILLED")
            raise KeyboardInterrupt from None
        else:
            self.set_final_status("FINISHED")
            self.flush(timeout_minutes)
        finally:
            self.close()

    def call_and_wait[T](self, action: Callable[[], T], timeout_minutes: float) -> T:
        """Run `action` after all queued requests and return its result. Retries stop after `timeout_minutes`."""
        self._retry_deadline = time.monotonic() + 60 * timeout_minutes
        try:
            return self._enqueue(action).result()
        except (MlflowException, *CONNECTION_ERRORS) as error:
            message = (
                f"MLflow failed: {error}\n"
                "Nothing is lost: run the same command with the same --name to complete the MLflow run."
            )
            raise RunError(redact_credentials(message)) from None

    def flush(self, timeout_minutes: float) -> None:
        """Wait for all queued requests. Raises `RunError` if MLflow stays unreachable for `timeout_minutes`."""
        self.call_and_wait(lambda: self.client.get_run(self.run_id), timeout_minutes)

    def close(self) -> None:
        """Wait for all queued requests, but retry for at most `_CLOSE_TIMEOUT_SECONDS`."""
        self._retry_deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        self._executor.shutdown()

    def _get_or_create_run(self, run_key: str, run_name: str, tags: dict[str, str]) -> str:
        existing_runs = self.client.search_runs([self.experiment_id], f"tags.`{_RUN_KEY_TAG}` = '{run_key}'")
        if not existing_runs:
            run = self.client.create_run(self.experiment_id, tags=tags | {_RUN_KEY_TAG: run_key}, run_name=run_name)
            return str(run.info.run_id)
        run = existing_runs[0]
        for metric_name in run.data.metrics:
            history = self.client.get_metric_history(run.info.run_id, metric_name)
            self._logged_points.update((point.key, point.step) for point in history)
        return str(run.info.run_id)

    def _enqueue[T](self, action: Callable[[], T]) -> Future[T]:
        return self._executor.submit(self._call_with_retries, action)

    def _call_with_retries[T](self, action: Callable[[], T]) -> T:
        if self._outage_error:  # an earlier request reached the deadline; fail fast instead of timing out again
            raise self._outage_error
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_outage),
            wait=_RETRY_WAIT,
            stop=lambda retry_state: time.monotonic() > self._retry_deadline,
            before_sleep=_warn_on_first_retry,
            reraise=True,
        )
        try:
            return retrying(action)
        except Exception as error:
            if _is_outage(error):
                self._outage_error = error
            elif not filesystem.is_disk_full_error(error):  # the run reports it, when it cannot save either
                console.print_status(f"MLflow rejected a request: {error}")
            raise


def _is_outage(error: BaseException) -> bool:
    """Retrying on a full disk would build a backlog ahead of the final status. A resumed run logs the rest again."""
    return is_transient_error(error) and not filesystem.is_disk_full_error(error)


def _warn_on_first_retry(retry_state: tenacity.RetryCallState) -> None:
    if retry_state.attempt_number == 1:
        console.print_status("MLflow is unreachable; requests are queued until it responds")
