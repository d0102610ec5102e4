"""What a case's process tells the scheduler. It imports nothing else, since the peer's environment uses it too."""

import json
import sys

ROW_PREFIX = "@row "
READY_LINE = "@ready"


def report_row(name: str, **metrics: float) -> None:
    """Printed at once, so that a later failure or timeout loses nothing."""
    print(f"\n{ROW_PREFIX}{json.dumps({name: metrics})}", flush=True)


def wait_for_turn() -> None:
    """Call between warming up and timing. It returns when no other case is running."""
    print(f"\n{READY_LINE}", flush=True)
    sys.stdin.readline()
