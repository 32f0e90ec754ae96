"""Async code does its blocking work on these threads, so that waiting for a lock never fills the host's executor."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_THREADS = 1024  # a thread is started only when all the others are busy


@cache
def executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "eventsink")


def in_thread(work: Callable[..., T], *arguments: Any, **named: Any) -> asyncio.Future[T]:
    """Start `work` on a worker thread with the caller's context variables, and return its future."""
    return asyncio.get_running_loop().run_in_executor(
        executor(), partial(copy_context().run, work, *arguments, **named)
    )


def is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=executor.cache_clear)
