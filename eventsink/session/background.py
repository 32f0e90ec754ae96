"""This module looks after open sessions: it flushes them each second, closes them at exit and drops them at a fork."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError

FLUSH_SECONDS = 1.0


class OpenSession(Protocol):
    closed: bool

    def flush_in_background(self) -> None: ...

    def close(self) -> None: ...

    def abandon(self) -> None: ...


class _Process:
    def __init__(self) -> None:
        self.sessions: WeakKeyDictionary[OpenSession, None] = WeakKeyDictionary()
        self.mutex = threading.Lock()
        self.flushing = False
        self.exiting = False
        self.has_finalizer = False


_process = _Process()
# Each maps an object to one of its class's functions. A bound method would keep the object alive.
_Hooks = WeakKeyDictionary[object, Callable[[Any], object]]
_exit_hooks, _fork_hooks = _Hooks(), _Hooks()


def watch(session: OpenSession) -> None:
    with _process.mutex:
        _process.sessions[session] = None
        _process.flushing = _process.flushing or start_thread(_flush_until_idle, "eventsink-flush")


def at_exit(method: Any) -> None:
    """Call a bound method when the process exits, if its object is still alive. Later objects come first."""
    _exit_hooks[method.__self__] = method.__func__


def after_fork(method: Any) -> None:
    """Call a bound method in each forked child, if its object is still alive."""
    _fork_hooks[method.__self__] = method.__func__


def is_exiting() -> bool:
    """Return whether the exit flush has run. Nothing will flush a later write unless its writer does."""
    return _process.exiting


def start_thread(target: Callable[[], None], name: str) -> bool:
    if not _process.has_finalizer and (workers := sys.modules.get("multiprocessing.util")):
        _process.has_finalizer = True  # a multiprocessing worker skips atexit, but runs these
        workers.Finalize(None, _before_exit, exitpriority=0)
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError:  # the interpreter is shutting down
        return False
    return True


def _open_sessions() -> list[OpenSession]:
    return [session for ref in _process.sessions.keyrefs() if (session := ref()) and not session.closed]


def _flush_until_idle() -> None:
    while True:
        time.sleep(FLUSH_SECONDS)
        _flush_all()
        with _process.mutex:
            if not _open_sessions():
                _process.flushing = False
                return


def _flush_all() -> None:
    for session in _open_sessions():
        session.flush_in_background()


def _before_exit() -> None:
    _process.exiting = True
    for finish in [*reversed(_bound(_exit_hooks)), *(session.close for session in _open_sessions())]:
        try:
            finish()
        except EventSinkError as error:
            warn("could not flush at exit", error=str(error))


def _in_forked_child() -> None:
    global _process
    inherited, _process = _open_sessions(), _Process()
    for session in inherited:
        session.abandon()
    for hook in _bound(_fork_hooks):
        hook()


def _bound(hooks: _Hooks) -> list[Callable[[], object]]:
    return [partial(hooks[owner], owner) for ref in hooks.keyrefs() if (owner := ref()) is not None]


atexit.register(_before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
