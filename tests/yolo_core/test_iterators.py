import threading

import pytest

from yolo_core.iterators import prefetch_in_thread


def test_prefetch_in_thread_falsy_items_yielded_in_order():
    items = [0, None, [], "last"]
    assert list(prefetch_in_thread(items)) == items


def test_prefetch_in_thread_produces_next_item_before_it_is_requested():
    is_produced = threading.Event()

    def generate_items():
        yield 1
        is_produced.set()
        yield 2

    iterator = prefetch_in_thread(generate_items())
    assert next(iterator) == 1
    assert is_produced.wait(timeout=10)
    assert list(iterator) == [2]


def test_prefetch_in_thread_producer_error_propagates():
    iterator = prefetch_in_thread(1 / divisor for divisor in (1, 0))
    assert next(iterator) == 1
    with pytest.raises(ZeroDivisionError):
        next(iterator)
