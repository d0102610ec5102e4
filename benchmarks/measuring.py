"""Helpers for all benchmarks: run commands, measure their time and memory, and print the measurements."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple, TextIO

import joblib
import psutil

from yolo_core.spec import ModelSpec

type Measurements = dict[str, float]
"""Values by their printed label, which includes the unit."""

THROUGHPUT = "images/s"
WALL_TIME = "whole command, s"
PEAK_MEMORY = "peak GB"

_MEMORY_POLL_INTERVAL_SECONDS = 0.5


class Ratio(NamedTuple):
    """One measurement of the case `numerator`, divided by the same measurement of the case `denominator`."""

    numerator: str
    denominator: str
    label: str


def hide_gpus() -> None:
    """Make this process and its children, the peer included, run on the CPU. `benchmarks.gpu` covers GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def run_cli(*arguments: object) -> tuple[dict[str, Any], list[tuple[str, float]]]:
    """Run `yolo-ray`, and return its JSON result and each line of its stderr with the seconds since the start."""
    command = [sys.executable, "-m", "pipelines", *map(str, arguments), "--json"]
    start_time = time.perf_counter()
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        stdout = pool.submit(process.stdout.read)
        timed_lines = [(line, time.perf_counter() - start_time) for line in process.stderr]
        if process.wait():
            sys.exit("".join(line for line, _ in timed_lines))
        return json.loads(stdout.result()), timed_lines


def run_peer_script(python: str, script_name: str, *arguments: object, cwd: Path | None = None) -> dict[str, float]:
    """Run a script of this directory with the peer's interpreter, and return the JSON of its last output line."""
    # Path.resolve() would follow the interpreter's symbolic link out of its virtual environment.
    command = [Path(python).absolute(), Path(__file__).with_name(script_name), *map(str, arguments)]
    stdout = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(stdout.splitlines()[-1])


def run_peer_prediction(python: str, spec: ModelSpec, image_directory: Path, batch_size: int) -> Measurements:
    """Time the peer with an untrained network of the architecture, class count and image size in `spec`."""
    arguments = image_directory, spec.arch, len(spec.classes), spec.image_size, batch_size, joblib.cpu_count()
    start_time = time.perf_counter()
    result = run_peer_script(python, "peer_predict.py", *arguments)
    return {THROUGHPUT: result["images_per_second"], WALL_TIME: time.perf_counter() - start_time}


@contextlib.contextmanager
def measure_resources() -> Iterator[Measurements]:
    """Measure the block's wall time, and the peak private memory of all child processes together, Ray's included."""
    measurements = {WALL_TIME: 0.0, PEAK_MEMORY: 0.0}
    stop_event = Event()

    def poll_memory() -> None:
        while not stop_event.wait(_MEMORY_POLL_INTERVAL_SECONDS):
            private_bytes = sum(map(_get_private_bytes, psutil.Process().children(recursive=True)))
            measurements[PEAK_MEMORY] = max(measurements[PEAK_MEMORY], private_bytes / 1e9)

    start_time = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(poll_memory)
        try:
            yield measurements
        finally:
            measurements[WALL_TIME] = time.perf_counter() - start_time
            stop_event.set()


def _get_private_bytes(process: psutil.Process) -> int:
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def compare_cases(
    cases: dict[str, Callable[[], Measurements]],
    selected_names: Sequence[str] | None,
    round_count: int,
    ratios: Sequence[Ratio],
) -> None:
    """Run the selected cases, or all of them, and print a table. Cases alternate, so drift affects them equally."""
    rounds = []
    for _ in range(round_count):
        results = {}
        for name, run_case in cases.items():
            if not selected_names or name in selected_names:
                results[name] = run_case()
                print_table([{name: results[name]}], sys.stderr)  # a later failure must not lose this result
        for numerator, denominator, label in ratios:
            if numerator in results and denominator in results:
                quotient = results[numerator][label] / results[denominator][label]
                results.setdefault(f"{numerator} / {denominator}", {})[label] = quotient
        rounds.append(results)
    print_table(rounds)


def print_table(rounds: list[dict[str, Measurements]], file: TextIO | None = None) -> None:
    """Print a row for each case, with the median, minimum and maximum of each measurement over the rounds."""
    for name, measurements in rounds[0].items():
        cells = []
        for label in measurements:
            values = [results[name][label] for results in rounds]
            cells.append(f"{label} {_format_median_and_range(values)}")
        print(f"{name:30}", "; ".join(cells), file=file, flush=True)


def _format_median_and_range(values: list[float]) -> str:
    minimum, median, maximum = map(_format_number, (min(values), statistics.median(values), max(values)))
    return median if minimum == maximum else f"{median} ({minimum} to {maximum})"


def _format_number(value: float) -> str:
    return f"{value:.3g}" if value < 999 else f"{value:,.0f}"
