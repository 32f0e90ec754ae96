"""A worker is a process that runs one operation after another, and keeps its stores open in between."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
import traceback
from functools import cache
from itertools import count

from eventsink import EventStore
from eventsink.disk.filesystem import LocalFile, LocalFileSystem
from eventsink.recording.failures import causes

_FILE_CHANGES = {LocalFile: ("write", "truncate", "sync"), LocalFileSystem: ("make_dir", "replace", "remove")}
_PATIENCE_SECONDS = 120
# Starting a process polls all the others. An exit code can be read only once, and a second reader takes it to be 255.
_exit_codes = threading.Lock()
# All but the first would otherwise be imported on first use, in each new worker.
_PRELOADED = [
    "together.operations",
    "filelock",
    "genai_prices.data",
    "langchain_anthropic",
    "langchain_openai",
    "openai.resources.chat",
    "openai.resources.responses",
    "eventsink.index.catalog.local",
    "eventsink.index.search.searcher",
]


class Worker:
    """This is the test's end of a worker. It is forked from a process that has imported every runtime."""

    def __init__(self, folder, server):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder, server), daemon=True)
        with _exit_codes:
            self._process.start()
        theirs.close()

    def run(self, operation, fatal_change, on_point):
        """Return the operation's outcome and result. The worker stands still while `on_point` is called."""
        try:
            self._pipe.send((operation.name, operation.number, operation.sessions, operation.options, fatal_change))
            while self._pipe.poll(_PATIENCE_SECONDS):
                kind, value = self._pipe.recv()
                if kind != "point":
                    return kind, value
                on_point(value)
                self._pipe.send(None)
        except (EOFError, ConnectionError):
            code = self._exit_code()
            assert code == -signal.SIGKILL, f"the worker crashed in operation {operation.number}, with exit code {code}"
            return "killed", None
        raise AssertionError(f"operation {operation.number} hangs")

    def kill(self):
        self._process.kill()

    def close(self):
        self.kill()
        self._exit_code()
        self._pipe.close()

    def _exit_code(self):
        with _exit_codes:
            self._process.join()
            return self._process.exitcode


class Job:
    """A job is what an operation knows in its worker."""

    def __init__(self, pipe, folder, server, number, sessions):
        self._pipe, self.folder, self.server, self.number, self.sessions = pipe, folder, server, number, sessions

    def store(self, place):
        return _open_store(self.folder / place)

    def reach(self, point):
        """Tell the test how far the operation has got, and wait for whatever it does then."""
        self._pipe.send(("point", point))
        self._pipe.recv()


class _Killer:
    """A killer sends SIGKILL to its process in place of a chosen change to a file. It lets half of a write through."""

    def __init__(self):
        self._mutex = threading.Lock()
        self.aim(None)
        for owner, names in _FILE_CHANGES.items():
            for name in names:
                setattr(owner, name, self._counted(getattr(owner, name)))

    def aim(self, fatal_change):
        with self._mutex:
            self._changes, self._fatal_change = count(1), fatal_change

    def _counted(self, change):
        def counted(*arguments):
            with self._mutex:
                if next(self._changes) == self._fatal_change:
                    if change.__name__ == "write":
                        change(*arguments[:-1], arguments[-1][: len(arguments[-1]) // 2])
                    os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments)

        return counted


_open_store = cache(EventStore)


def _serve(pipe, folder, server):
    from together import operations  # which the test's own process is spared

    gc.freeze()  # or each collection would copy the pages of every runtime
    logging.disable()
    killer = _Killer()
    while True:
        name, number, sessions, options, fatal_change = pipe.recv()
        killer.aim(fatal_change)
        try:
            answer = "done", getattr(operations, name)(Job(pipe, folder, server, number, sessions), **options)
        except Exception as error:
            answer = "failed", ([type(each).__name__ for each in causes(error)], traceback.format_exc())
        killer.aim(None)
        pipe.send(answer)
