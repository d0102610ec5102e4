"""Scoped changes to the process: environment variables and the garbage collector."""

import atexit
import contextlib
import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the first request fails fast; RunLogger retries the later ones
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def is_embedded() -> bool:
    """Return whether this process starts its own Ray. Ray also sets RAY_ADDRESS for the driver of a job."""
    return not os.environ.get("RAY_ADDRESS")


@contextlib.contextmanager
def preserve_environment(*names: str) -> Iterator[None]:
    """On exit, restore the variables `names` to their current values, or unset them if they are unset now."""
    previous_values = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` within the block."""
    with preserve_environment(*variables):
        os.environ.update(variables)
        yield


def use_environment_defaults(defaults: Mapping[str, str]) -> AbstractContextManager[None]:
    """Within the block, set those of `defaults` that the user has not set."""
    return override_environment({name: value for name, value in defaults.items() if name not in os.environ})


def use_mlflow_defaults() -> AbstractContextManager[None]:
    """Disable MLflow's telemetry and output within the block. MLflow reads these both on import and on use."""
    return use_environment_defaults(MLFLOW_DEFAULTS)


@contextlib.contextmanager
def freeze_gc_after_imports() -> Iterator[None]:
    """Exclude the millions of permanent objects that the block's imports create from every garbage collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # otherwise Triton, which torchvision imports, prints its objects as leaks at exit
        gc.enable()
