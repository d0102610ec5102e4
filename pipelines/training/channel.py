"""Communication between the workers and the driver, which is the only process that uses MLflow and the terminal.

Ray Train's `UserCallback` cannot replace it: callbacks run in the controller and after a barrier, and `FailureConfig`
cannot exclude an exception from retries.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray

from pipelines.runtime import console, resources
from pipelines.training.events import Event

_POLL_INTERVAL_SECONDS = 0.25


class _EventChannelActor:
    def __init__(self) -> None:
        self._events: list[tuple[str, Event]] = []
        self._fatal_errors: dict[str, Exception] = {}
        self._pruned_runs: set[str] = set()

    def add_event(self, run_directory: str, event: Event) -> None:
        self._events.append((run_directory, event))

    def drain_events(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def set_fatal_error(self, run_directory: str, error: Exception) -> None:
        self._fatal_errors.setdefault(run_directory, error)

    def get_fatal_error(self, run_directory: str) -> Exception | None:
        return self._fatal_errors.get(run_directory)

    def request_pruning(self, run_directory: str) -> None:
        self._pruned_runs.add(run_directory)

    def is_pruned(self, run_directory: str) -> bool:
        return run_directory in self._pruned_runs


class EventChannel:
    """The events, fatal errors and pruning requests of any number of runs, by run directory. It is picklable."""

    def __init__(self) -> None:
        driver_node = resources.get_current_node_selector()  # a worker's node may be lost
        self._actor: Any = ray.remote(num_cpus=0, label_selector=driver_node)(_EventChannelActor).remote()

    def send_event(self, run_directory: str, event: Event) -> None:
        """Queue `event` for the driver, without blocking."""
        self._actor.add_event.remote(run_directory, event)

    def set_fatal_error(self, run_directory: str, error: Exception) -> None:
        """Record an error that would recur after a restart. Only the first one of a run is kept."""
        ray.get(self._actor.set_fatal_error.remote(run_directory, error))

    def get_fatal_error(self, run_directory: str) -> Exception | None:
        return ray.get(self._actor.get_fatal_error.remote(run_directory))

    def request_pruning(self, run_directory: str) -> None:
        """Ask a run to stop. Unlike a killed run, it releases its workers and writes its outcome."""
        ray.get(self._actor.request_pruning.remote(run_directory))

    def is_pruned(self, run_directory: str) -> bool:
        return ray.get(self._actor.is_pruned.remote(run_directory))

    @contextlib.contextmanager
    def dispatch_events(self, handler: Callable[[str, Event], None]) -> Iterator[None]:
        """Call `handler(run_directory, event)` on a background thread, for each event sent before the block exits.

        If `handler` raises, the first exception of each type is printed, and later events are still dispatched.
        """
        block_exited = threading.Event()
        reported_types: set[type] = set()

        def dispatch_event(run_directory: str, event: Event) -> None:
            try:
                handler(run_directory, event)
            except Exception as error:
                if type(error) not in reported_types:
                    reported_types.add(type(error))
                    console.print_status(f"cannot report a {type(event).__name__}; training continues: {error!r}")

        def poll_events() -> None:
            is_last_poll = False
            while not is_last_poll:
                is_last_poll = block_exited.wait(_POLL_INTERVAL_SECONDS)
                for run_directory, event in ray.get(self._actor.drain_events.remote()):
                    dispatch_event(run_directory, event)

        thread = threading.Thread(target=poll_events, daemon=True)
        thread.start()
        try:
            yield
        finally:
            block_exited.set()
            thread.join()
