"""The world is one host, its backup, a broker and a centre, with the workers that use them."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

from ledger_api import LedgerApi, Reply
from nats_server import NatsServer

from eventsink import EventStore, SessionPersistenceSink
from together.history import BROKER, HOST, MARKER, PERSON, History, Operation, marker, tick
from together.workers import Worker

KILL = object()

# An operation may fail in these ways, because of what the others do. It may also fail if its response is dropped.
_REFUSALS = {
    "AlreadyResumedError",
    "DamagedLogError",
    "EventSinkError",  # a pause could not be claimed, or a session could not be erased
    "EventsNotStoredError",
    "SessionDeletedError",
    "SessionLockedError",
    "SessionNotFoundError",
}


class World(ExitStack):
    """Threads may share a world. `queues` has a lock for each thing that a user would not do twice at once."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.history, self.queues = folder, History(), defaultdict(threading.Lock)
        self._numbers, self._idle_workers = count(1), []
        (folder / HOST).mkdir()  # a backup refuses a root that does not exist
        (folder / "refunds").touch()
        self.broker = NatsServer(folder / BROKER).start()
        self.callback(self.broker.kill)

    def run(self, name, *sessions, at=None, fatal_change=None, replies=None, **options):
        """Run one of the `operations` in a worker, and return it once it has ended.

        Args:
            at: For each named point that the operation may reach, `KILL` or a function to call while it waits there.
            fatal_change: Kill the worker in place of its change to a file that has this number.
            replies: A function that gets the operation's number and returns what the model is to answer.
        """
        worker, at = self._take_worker(), dict(at or {})
        operation = Operation(number := next(self._numbers), name, sessions, options)
        self.history.operations[number] = operation
        operation.notes += [f"fatal change {fatal_change}"] if fatal_change else []
        if operation in self.history.writes():
            options["tags"] = {
                "operation": str(number),
                "tenant": tenant_of(sessions[0]),
                "person": marker(number, PERSON),
            }

        def on_point(point):
            operation.notes.append(f"{point} at {(now := tick())}")
            if point != "prepared":
                operation.handed_over = min(operation.handed_over, now)
            if point == "tool":
                operation.texts.add(marker(number, "result"))
            action = at.pop(point, lambda: None)
            worker.kill() if action is KILL else action()

        script = replies(number) if replies else []
        with self._provider(operation, script, on_point):
            operation.outcome, operation.result = worker.run(operation, fatal_change, on_point)
        operation.ended = tick()
        operation.handed_over = min(operation.handed_over, operation.ended)
        if operation.outcome != "killed":
            self._idle_workers.append(worker)
        if operation.outcome == "failed":
            operation.result, trace = operation.result
            assert _REFUSALS & {*operation.result} or any(reply.breaks for reply in script), f"{operation}\n{trace}"
        return operation

    def at_once(self, *functions):
        with ThreadPoolExecutor(len(functions)) as threads:
            return [future.result() for future in [threads.submit(each) for each in functions]]

    @contextmanager
    def holding(self, session_id):
        """Keep every writer out of a session on the host, and yield the path of its log."""
        with (
            EventStore(self.folder / HOST) as store,
            SessionPersistenceSink(store, strict=True, lock_timeout=60) as sink,
            sink.exclusive(session_id),
        ):
            yield store.internals.backend.session(session_id).folder.log

    def _take_worker(self):
        try:
            return self._idle_workers.pop()
        except IndexError:
            worker = Worker(self.folder, self.broker.url)
            self.callback(worker.close)
            return worker

    @contextmanager
    def _provider(self, operation, script, on_point):
        """Give a run an API of its own, so that the ledger has its responses alone."""
        if not script:
            yield
            return
        api, failures, answering = LedgerApi(), [], threading.Lock()

        def on_request():
            try:
                with answering:
                    on_point("request")
            except Exception as error:  # the server's thread would swallow it
                failures.append(error)

        api.script, api.on_request, operation.options["url"] = list(script), on_request, api.url
        self.callback(api.server_close)  # a response's id has the port in it, so no later API may get that
        try:
            yield
        finally:
            api.shutdown()
            with answering, api.mutex:
                api.script = [Reply(status=503)]  # for a killed worker's request that is still on its way
        for error in failures:
            raise error
        operation.ledger += [(answer.uncached, answer.cached, answer.output) for answer in api.ledger]
        operation.texts |= {found[0].decode() for found in MARKER.finditer(repr(api.ledger).encode())}


def tenant_of(session_id):
    return "acme" if len(session_id) % 2 else "zeta"
