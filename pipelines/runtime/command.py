"""The process settings that apply while a command function runs, from the command line or from Python."""

import functools
from collections.abc import Callable
from typing import Protocol

from pipelines.runtime import console
from pipelines.runtime.environment import use_mlflow_defaults


class _HasVerbosity(Protocol):
    @property
    def verbose(self) -> bool: ...


def run_as_command[ConfigT: _HasVerbosity, ResultT](
    function: Callable[[ConfigT], ResultT],
) -> Callable[[ConfigT], ResultT]:
    """Decorate a command function: apply MLflow's defaults and `config.verbose` until it returns."""

    @functools.wraps(function)
    def run_command(config: ConfigT) -> ResultT:
        with use_mlflow_defaults(), console.use_verbosity(config.verbose):
            return function(config)

    return run_command
