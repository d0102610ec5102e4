"""A lock that is stored in the MLflow registry, so that it also excludes users who share no storage.

MLflow has no compare-and-swap. Each contender therefore adds a unique tag to the registered model and then reads all
tags. It owns the lock if it sees no other contender's tag; otherwise it removes its own and retries.
"""

import contextlib
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator

import mlflow

_STALE_LOCK_SECONDS = 30  # an owner makes only a few requests, so a tag this old belongs to a killed process
_MAX_RETRY_DELAY_SECONDS = 0.5


@contextlib.contextmanager
def hold_model_lock(client: mlflow.MlflowClient, model_name: str, lock_name: str) -> Iterator[None]:
    """Wait for the lock `lock_name` of a registered model. The block must be much shorter than the stale timeout."""
    key_prefix = f"lock.{lock_name}."
    waited_seconds: dict[str, float] = defaultdict(float)  # by tag key; independent of other hosts' clocks
    while True:
        own_key = key_prefix + secrets.token_hex(8)
        client.set_registered_model_tag(model_name, own_key, "held")
        try:
            tags = client.get_registered_model(model_name).tags
            other_keys = [key for key in tags if key.startswith(key_prefix) and key != own_key]
            if not other_keys:
                yield
                return
        finally:
            client.delete_registered_model_tag(model_name, own_key)

        delay_seconds = random.SystemRandom().uniform(0, _MAX_RETRY_DELAY_SECONDS)  # contenders may share a seed
        time.sleep(delay_seconds)
        for key in other_keys:
            waited_seconds[key] += delay_seconds
            if waited_seconds[key] >= _STALE_LOCK_SECONDS:
                client.delete_registered_model_tag(model_name, key)
