"""This module imports sessions one after another, or in several processes."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from eventsink.errors import EventSinkError, StorageUnavailableError
from eventsink.formats.common.database import reusing_connections
from eventsink.formats.common.importer import Source
from eventsink.storage.backend import Backend
from eventsink.store import EventStore
from eventsink.transfer.merge import merge
from eventsink.transfer.options import ImportOptions, MergeResult
from eventsink.transfer.watching import ImportWatch

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # more than a batch holds


class ImportJob(NamedTuple):
    """A job holds one session's sources, with their fingerprint, size and time as they were found."""

    sources: Sequence[Source]
    fingerprint: str
    size: int
    modified_ns: int


Outcome = tuple[ImportJob, MergeResult]


def collect_garbage_rarely() -> None:
    """Tune the garbage collector for a process that only imports. Parsed JSON has no cycles for it to find."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def run_here(
    store: EventStore, jobs: Sequence[ImportJob], options: ImportOptions, watch: ImportWatch | None = None
) -> Generator[Outcome, None, None]:
    """Run the jobs in this process, and yield each with its result."""
    return ((job, _import(store, job.sources, options, watch)) for job in jobs)


def run_in_processes(
    store: EventStore, jobs: Sequence[ImportJob], options: ImportOptions, count: int
) -> Generator[Outcome, None, None]:
    """Run the jobs in `count` processes, in their order, and yield each with its result as it finishes."""
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
    from multiprocessing import get_context

    backend = store.internals.backend
    root = backend.folder.path if backend.folder else backend  # a database's location lacks its password
    # Spawn, because a fork would copy the caller's threads and open sessions.
    pool = ProcessPoolExecutor(count, get_context("spawn"), _start_worker, (root, store.internals.prices.path))
    try:
        with _interrupts_blocked():
            futures = {pool.submit(_work, job.sources, options): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BrokenExecutor:
        raise EventSinkError("An import process was killed. What is imported so far is kept: run it again.") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Block Ctrl-C while workers start. They inherit the block, so it cannot reach them before they ignore it."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _import(
    store: EventStore, sources: Sequence[Source], options: ImportOptions, watch: ImportWatch | None = None
) -> MergeResult:
    """Merge one session's sources, and return a failure as part of the result so that the other sessions go on."""
    session_id, total = sources[0].session_id, MergeResult()
    try:
        with store.internals.writers.borrow(session_id) as engine, store.internals.catalog.keeping_up(engine):
            for source in sources:
                total += merge(engine, source, options, watch)
            engine.flush()
    except StorageUnavailableError:
        raise
    except EventSinkError as error:
        return MergeResult(errors=[str(error)])
    finally:
        store.internals.writers.release(session_id)
    return total


_store: EventStore
_until_exit = ExitStack()


def _start_worker(root: Path | Backend, prices: Path | None) -> None:
    global _store
    _store = EventStore(root, prices=prices)
    _until_exit.enter_context(reusing_connections())
    collect_garbage_rarely()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us between sessions
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _work(sources: Sequence[Source], options: ImportOptions) -> MergeResult:
    return _import(_store, sources, options)
