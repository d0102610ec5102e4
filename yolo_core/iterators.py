"""Iterator utilities."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_in_thread[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items` in order, producing each on a background thread while the caller processes the previous one."""
    wrapped_items = ([item] for item in items)  # an empty list marks the end, so an item can have any value
    with ThreadPoolExecutor(max_workers=1) as executor:
        future: Future[list[T]] = executor.submit(next, wrapped_items, [])
        while wrapped_item := future.result():
            future = executor.submit(next, wrapped_items, [])
            yield wrapped_item[0]
