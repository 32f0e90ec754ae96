"""This module runs the import of `serve --import` in a process of its own, so that pages stay quick meanwhile.

The process reads its settings from standard input, and ends when that closes, as it does however the server ends.
It writes its status to standard output as lines of JSON, and what a person should read to standard error.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, TextIO

from eventsink.cli.common import complain, print_warnings
from eventsink.errors import EventSinkError, NothingToImportError
from eventsink.events import redact_secrets
from eventsink.render.text import plural
from eventsink.store import EventStore
from eventsink.web.import_status import ImportStatus

if TYPE_CHECKING:
    from eventsink.transfer.importing import ImportReport

_SECONDS_TO_STOP = 3
_SECONDS_UNANNOUNCED = 2
_NICENESS = 5


@contextmanager
def importing(
    root: str | None, show: Callable[[ImportStatus], None], *, usage_only: bool, redact: bool
) -> Iterator[None]:
    """Keep importing into the store at `root` until the block ends, and call `show` with each new status."""
    command = [sys.executable, "-P", "-m", __name__]
    show(ImportStatus(is_busy=True))
    # In a session of its own, Ctrl-C reaches only the server. A URL's password stays off the command line.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdin
        process.stdin.write(json.dumps([root, usage_only, redact]).encode() + b"\n")
        process.stdin.flush()
        relay = threading.Thread(target=_relay, args=[process, show], name="eventsink-import", daemon=True)
        relay.start()
        try:
            yield
        finally:
            process.stdin.close()
            relay.join()


def _relay(process: subprocess.Popen[bytes], show: Callable[[ImportStatus], None]) -> None:
    assert process.stdin
    assert process.stdout
    for line in process.stdout:
        show(ImportStatus(**json.loads(line)))
    if not process.stdin.closed:
        show(stopped := ImportStatus(has_stopped=True))
        complain(str(stopped.notice))


def _keep_importing(store: EventStore, statuses: TextIO, *, usage_only: bool, redact: bool) -> None:
    # The server loads this module too, and has no use for the importers.
    from eventsink.cli.transfer import default_processes, keep_importing, print_import
    from eventsink.formats import formats
    from eventsink.transfer.importing import run_import
    from eventsink.transfer.request import ImportRequest
    from eventsink.transfer.watching import ImportWatch
    from eventsink.transfer.workers import collect_garbage_rarely

    masking = redact_secrets if redact else None
    request = ImportRequest(usage_only=usage_only, redact=masking, processes=default_processes())
    watch, shown, is_first = ImportWatch(unattended=True), ImportStatus(is_busy=True), True
    places = {name: [str(path) for path in paths] for name, each in formats().items() if (paths := each.usual_places())}

    def show(status: ImportStatus) -> None:
        nonlocal shown
        if status != shown:
            print(json.dumps(asdict(shown := status)), file=statuses, flush=True)

    def show_progress(began: float, done: int, total: int) -> None:
        if total and (shown.is_busy or time.monotonic() > began + _SECONDS_UNANNOUNCED):
            show(ImportStatus(is_busy=True, percent=100 * done // total))

    def import_once() -> ImportReport:
        try:
            return run_import(store, request, watch, partial(show_progress, time.monotonic()))
        except NothingToImportError:
            raise NothingToImportError("No coding agent has sessions in its usual place.") from None
        finally:
            show(ImportStatus(places=places))

    def print_round(report: ImportReport) -> None:
        nonlocal is_first
        if is_first or not report.ok:
            print_import(report, by_format=is_first)
        if is_first and watch.without_text:
            complain(
                f"Only usage is added to {plural(len(watch.without_text), 'session')} whose text was left out, masked "
                "or deleted earlier. `eventsink import` adds the text."
            )
        is_first = False

    collect_garbage_rarely()
    if sys.platform != "win32":
        os.nice(_NICENESS)
    keep_importing(store, request, watch, import_once, print_round)


def _stop_with_server() -> None:
    """Interrupt the import, and end it outright if that takes long. The next import carries on from either."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_STOP)
    os._exit(1)


def _main() -> None:
    root, usage_only, redact = json.loads(sys.stdin.readline())
    print_warnings()
    # Only this process holds the copy, so the server sees it close even if a worker lingers.
    with suppress(KeyboardInterrupt, BrokenPipeError), os.fdopen(os.dup(1), "w") as statuses:
        os.dup2(2, 1)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        threading.Thread(target=_stop_with_server, daemon=True).start()
        try:
            with redirect_stdout(sys.stderr):
                _keep_importing(EventStore(root), statuses, usage_only=usage_only, redact=redact)
        except EventSinkError as error:
            complain(str(error))


if __name__ == "__main__":
    _main()
