"""A signal handler or a callback can call eventsink while the same thread is in the middle of a write.

Letting it in would break the chain, and making it wait would deadlock. So the inner call is put off until the outer
one ends, however that ends.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec

P = ParamSpec("P")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.busy = self.catching_up = False
        self.put_off: list[Callable[[], None]] = []


_thread = _Thread()


def one_at_a_time(call: Callable[P, None]) -> Callable[P, None]:
    @wraps(call)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        if _thread.busy:
            _thread.put_off.append(partial(call, *args, **kwargs))
            return
        try:
            _thread.busy = True
            call(*args, **kwargs)
        finally:
            _thread.busy = False
            if _thread.put_off:
                _catch_up()

    return guarded


def is_catching_up() -> bool:
    return _thread.catching_up


def _catch_up() -> None:
    before, _thread.catching_up = _thread.catching_up, True
    try:
        one_at_a_time(_thread.put_off.pop(0))()  # which goes on to the next
    finally:
        _thread.catching_up = before
