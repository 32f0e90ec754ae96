"""This module starts Python processes quickly, by forking them from a server that has done their imports.

Each is a real child of the test's process, with its own files, folder, environment, signals and exit status. A test of
start-up or of lazy imports uses `subprocess` instead. `make test-long` forks nothing.
"""

import atexit
import ctypes
import os
import pickle
import socket
import subprocess
import sys
import threading
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from eventsink.cli import COMMANDS

LIBRARY = ("eventsink",)
COMMAND_LINE = (
    *LIBRARY,
    *(f"eventsink.cli.{command.module}" for command in COMMANDS.values()),
    "eventsink.cli.parsing",
    "eventsink.index.catalog.catalog",
    "eventsink.index.search.searcher",
    "eventsink.relay",
    "eventsink.render.pages.transcript",
    "genai_prices.data",
    "rich.console",
    "structlog",
)

_IS_ON = sys.platform == "linux" and not os.environ.get("EVENTSINK_LONG_TESTS")
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ")
_SET_CHILD_SUBREAPER = 36
_mutex, _turns = threading.Lock(), count()


class Forked(subprocess.Popen):
    """This is a `Popen` for `python [-u] (-c CODE | -m MODULE | FILE) ...`, with the modules in `imported` loaded.

    It starts a new interpreter if `imported` is empty, or if the environment has a setting for Python's start-up.
    """

    def __init__(self, arguments, imported, **options):
        self._imported, self._options = tuple(imported), options
        super().__init__([sys.executable, *map(str, arguments)], **options)

    def _execute_child(self, command, *others):
        env = self._options.get("env") or os.environ
        settings = {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
        if not (_IS_ON and self._imported) or settings.keys() - {"LANG"} or self._options.get("preexec_fn"):
            return super()._execute_child(command, *others)
        pipes = others[9:15]  # for each standard stream, the end that reads and the end that writes
        files = [number if file == -1 else file for number, file in enumerate([pipes[0], pipes[3], pipes[5]])]
        request = {
            "arguments": command[1:],
            "env": dict(env),
            "cwd": str(Path(self._options.get("cwd", "")).absolute()),
            "start_new_session": self._options.get("start_new_session"),
        }
        with _mutex:
            # Forks share their server's hash seed, so two servers take turns: two workers in one test then differ.
            turn = next(_turns) % 2 if self._imported in (LIBRARY, COMMAND_LINE) else 0
            self.pid = _fork(_server(self._imported, settings.get("LANG", ""), turn), request, files)
        self._child_created = True
        return self._close_pipe_fds(*pipes)


def run(arguments, imported, *, input=b"", **options):
    """Run a `Forked` process to its end, and return what it wrote as text."""
    with Forked(arguments, imported, stdin=-1, stdout=-1, stderr=-1, **options) as process:
        try:
            output, errors = process.communicate(input, timeout=120)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output.decode(), errors.decode())


def _fork(server, request, files):
    """The server orphans the new process, and Linux hands it to this one while it is a subreaper."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        socket.send_fds(server, [pickle.dumps(request)], files)
        pid = server.recv(32)
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    assert pid, "the fork server has exited"
    return int(pid)


@cache
def _server(imported, language, _turn):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    home = TemporaryDirectory()
    command = [sys.executable, Path(__file__).with_name("fork_server.py"), *imported]
    with theirs:
        process = subprocess.Popen(command, stdin=theirs, cwd=home.name, env={"HOME": home.name, "LANG": language})

    @atexit.register
    def stop():
        process.kill()
        process.wait()
        home.cleanup()

    return ours
