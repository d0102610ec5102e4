"""`EventChannel` on a real Ray actor. The tests share one channel, and use different run directories."""

import pytest

from pipelines.training.channel import EventChannel
from pipelines.training.events import StepCompleted
from yolo_core.errors import RunError, UserError


@pytest.fixture(scope="module")
def channel(ray_cluster):
    return EventChannel()


def test_dispatch_events_when_block_raises_delivers_pending_events_in_order(channel):
    expected = [("a", StepCompleted(1)), ("b", StepCompleted(1)), ("a", StepCompleted(2))]
    actual = []

    with pytest.raises(InterruptedError), channel.dispatch_events(lambda *arguments: actual.append(arguments)):
        for run_directory, event in expected:
            channel.send_event(run_directory, event)
        raise InterruptedError

    assert actual == expected


def test_dispatch_events_delivers_earlier_event_exactly_once(channel):
    channel.send_event("run", StepCompleted(1))
    events = []
    for _ in range(2):
        with channel.dispatch_events(lambda run_directory, event: events.append(event)):
            pass
    assert events == [StepCompleted(1)]


def test_get_fatal_error_after_two_errors_returns_first_for_that_run_only(channel):
    channel.set_fatal_error("failed", UserError("first"))
    channel.set_fatal_error("failed", RunError("second"))

    error = channel.get_fatal_error("failed")
    assert (type(error), str(error)) == (UserError, "first")
    assert channel.get_fatal_error("other") is None


def test_request_pruning_affects_that_run_only(channel):
    channel.request_pruning("pruned")
    assert channel.is_pruned("pruned")
    assert not channel.is_pruned("other")


def test_dispatch_events_when_handler_raises_reports_once_and_continues(channel, capfd):
    steps = []

    def record_step(run_directory, event):
        steps.append(event.step)
        raise KeyError("cause")

    with channel.dispatch_events(record_step):
        for step in (1, 2, 3):
            channel.send_event("run", StepCompleted(step))

    assert steps == [1, 2, 3]
    assert capfd.readouterr().err.count("cannot report a StepCompleted; training continues: KeyError('cause')") == 1
