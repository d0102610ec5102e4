"""The connection to Ray: to the cluster at RAY_ADDRESS, or to an embedded one that this process starts."""

import contextlib
import functools
import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipelines.runtime import console, ray_compat
from pipelines.runtime.environment import is_embedded, override_environment
from pipelines.runtime.reaper import run_reaper
from pipelines.runtime.redaction import has_credentials
from yolo_core.errors import UserError


@contextlib.contextmanager
def connect(*, reserved_cpus: int = 0) -> Iterator[None]:
    """Connect to Ray within the block, and restore the process's environment and Ray's logging afterwards.

    A connection that is already open is used and left open. An embedded Ray gets `reserved_cpus` logical CPUs
    in addition to the real ones, so that long-lived workers cannot starve Ray Data's tasks.
    """
    import ray  # takes a second, and `prepare` often runs without it

    with ray_compat.use_driver_defaults(), _preserve_output_settings():
        if ray.is_initialized():
            yield
        elif is_embedded():
            with _run_embedded_ray(reserved_cpus):
                yield
        elif os.environ["RAY_ADDRESS"].startswith("http"):
            raise UserError(
                "RAY_ADDRESS names a Jobs API: use `make train-cluster` or `ray job submit`, or unset it to run here"
            )
        elif has_credentials(os.environ["RAY_ADDRESS"]):
            raise UserError("RAY_ADDRESS must not contain credentials; set it to HOST:PORT, and set RAY_AUTH_TOKEN")
        else:
            with _initialize_ray():
                yield


@contextlib.contextmanager
def _run_embedded_ray(reserved_cpus: int) -> Iterator[None]:
    from pipelines.runtime.resources import get_cpu_count

    token = os.environ.get("RAY_AUTH_TOKEN") or _get_process_token()
    variables = ray_compat.get_loopback_environment(token) | ray_compat.NO_MONITORING_ENVIRONMENT
    with (
        tempfile.TemporaryDirectory() as dashboard_home,
        ray_compat.shorten_temporary_path(),
        run_reaper() as reaper_variables,
        override_environment(variables),
        ray_compat.force_loopback_address(),
        ray_compat.set_process_environment(reaper_variables, Path(dashboard_home)),
        ray_compat.disable_monitors(keep_log_monitor=console.is_verbose()),
        _initialize_ray(address="local", num_cpus=get_cpu_count() + reserved_cpus, include_dashboard=False),
    ):
        yield


@functools.cache
def _get_process_token() -> str:
    """Return one token for all connections, because Ray reads its token only once per process."""
    return secrets.token_hex(32)


@contextlib.contextmanager
def _initialize_ray(**options: Any) -> Iterator[None]:
    import ray

    verbose = console.is_verbose()
    try:
        with (
            preserve_signal_handler(signal.SIGTERM),  # Ray's native handler prints a stack trace
            ray_compat.keep_sigterm_handler(),
            ray_compat.redact_entrypoint(),
        ):
            ray.init(logging_level=logging.getLevelName(get_ray_log_level(verbose)), log_to_driver=verbose, **options)
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def preserve_signal_handler(signal_number: signal.Signals) -> Iterator[None]:
    """On exit, restore the handler of `signal_number`, which Ray replaces. Only the main thread has handlers."""
    handler = signal.getsignal(signal_number)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal_number, handler)


def get_ray_log_level(verbose: bool) -> str:
    return "INFO" if verbose else "ERROR"


def disable_ray_data_output() -> None:
    """Hide Ray Data's progress bars and, unless verbose, its log. Call this in each process that builds a Dataset."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(get_ray_log_level(console.is_verbose()))


@contextlib.contextmanager
def _preserve_output_settings() -> Iterator[None]:
    """On exit, restore what `ray.init` and `disable_ray_data_output` change."""
    import ray.data

    context = ray.data.DataContext.get_current()
    output_options = context.enable_progress_bars, context.print_on_execution_start
    levels = {logger: logger.level for logger in map(logging.getLogger, ("ray", "ray.data"))}
    try:
        yield
    finally:
        context.enable_progress_bars, context.print_on_execution_start = output_options
        for logger, level in levels.items():
            logger.setLevel(level)
