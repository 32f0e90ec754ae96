"""The spool keeps the spans that `serve --otlp` has taken, and is here so that a deletion can reach them.

A document has a line for each trace: a summary, a tab and the spans, both in JSON. Documents under `WAITING` hold spans
that are in no session yet. Those under `FILED` hold the outlines of spans that are, which place a late span.

`web/otlp/spans.py` makes the spans, and says what their fields are.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple, Self

from pydantic_core import from_json, to_json

from eventsink.errors import StorageError
from eventsink.events.values import Json
from eventsink.storage.backend import Backend

WAITING, FILED = "otlp/waiting", "otlp/filed"

_LOCK_SECONDS, _LOCK_PROBE_SECONDS = 60.0, 0.005


class TracePart(NamedTuple):
    """A trace part is the spans of one trace in one document, with what is needed to decide when to file them.

    Attributes:
        sessions: The session ids that the spans name.
        parents: The id of each span's parent, by the span's id. A root's is empty.
    """

    trace_id: str
    sessions: list[str]
    start: int
    parents: dict[str, str]
    data: bytes

    @classmethod
    def of(cls, trace_id: str, spans: Collection[Json]) -> Self:
        sessions = sorted({span["session"] for span in spans} - {None})
        parents = {span["id"]: span["parent"] for span in spans}
        return cls(trace_id, sessions, min(span["start"] for span in spans), parents, to_json(list(spans)))

    def spans(self) -> list[Json]:
        spans: list[Json] = from_json(self.data)
        return spans


class SpanSpool:
    """A span spool is a store's documents of spans. Anyone may add one, but must be `locked` to change one."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._documents = backend, backend.documents

    def add(self, folder: str, parts: Iterable[TracePart]) -> None:
        """Store a new document, and return once it would survive a power cut."""
        self.replace(f"{folder}/{time.time_ns():020}-{os.urandom(4).hex()}", parts)

    def names(self, folder: str) -> list[str]:
        """List a folder's documents, oldest first."""
        return [f"{folder}/{name}" for name in self._documents.names(folder) if not name.startswith(".")]

    def read(self, name: str) -> list[TracePart]:
        lines = (line.partition(b"\t") for line in (self._documents.read(name) or b"").splitlines())
        try:
            return [TracePart._make([*from_json(summary), data]) for summary, _, data in lines]
        except (ValueError, TypeError):
            raise StorageError(f"{self._documents.location(name)} is damaged. Remove it.") from None

    def replace(self, name: str, parts: Iterable[TracePart]) -> None:
        if data := b"".join(b"%b\t%b\n" % (to_json(part[:-1]), part.data) for part in parts):
            self._documents.write(name, data)
        else:
            self._documents.remove(name)

    def remove_unfinished(self, older_than: float) -> None:
        """Remove the temporary files that a killed process left, which it made over `older_than` seconds ago."""
        for folder in (WAITING, FILED):
            for name in self._documents.names(folder):
                if name.startswith(".") and time.time() - written_at(name) > older_than:
                    self._documents.remove(f"{folder}/{name}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        deadline = time.monotonic() + _LOCK_SECONDS
        with closing(self._backend.job_lock("otlp")) as lock:
            while not lock.take():
                if time.monotonic() > deadline:
                    raise StorageError("Another process keeps the spool of spans locked. Try again.")
                time.sleep(_LOCK_PROBE_SECONDS)
            yield

    def holds(self, session_id: str) -> bool:
        """Return whether any waiting span names this session, or has it as its trace id."""
        return any(_concerns(part, {session_id}) for _, part in self._parts(WAITING))

    def count_waiting(self) -> int:
        """Return how many spans and log records are in no session yet. One that was sent twice counts once."""
        return len({(part.trace_id, id_) for _, part in self._parts(WAITING) for id_ in part.parents})

    def erase(self, session_ids: Collection[str], *, keep_usage: bool) -> None:
        """Erase the spans of these sessions, or with `keep_usage` their text."""
        if not (session_ids and self._documents.names("otlp")):
            return
        sessions = set(session_ids)
        with self.locked():
            self.remove_unfinished(_LOCK_SECONDS)
            traces = {part.trace_id for _, part in self._parts(WAITING, FILED) if _concerns(part, sessions)}
            names, outlines = set(), defaultdict[str, dict[str, Json]](dict)
            for name, part in self._parts(WAITING, FILED) if traces else ():
                if part.trace_id in traces:
                    names.add(name)
                    outlines[part.trace_id] |= {span["id"]: outline(span) for span in part.spans()}
            chosen = {trace_id: spans_of(sessions, trace_id, spans) for trace_id, spans in outlines.items()}

            def cleared(part: TracePart) -> TracePart:
                if not (ids := chosen.get(part.trace_id)):
                    return part
                clear = outline if keep_usage else erased
                return TracePart.of(
                    part.trace_id, [clear(each) if each["id"] in ids else each for each in part.spans()]
                )

            # The spans that name the session go last, so that a killed deletion can find the others again.
            for name in sorted(names, key=lambda name: any(_concerns(part, sessions) for part in self.read(name))):
                self.replace(name, map(cleared, self.read(name)))

    def _parts(self, *folders: str) -> Iterator[tuple[str, TracePart]]:
        return ((name, part) for folder in folders for name in self.names(folder) for part in self.read(name))


def written_at(name: str) -> float:
    """Return when the document with this name was first written, in seconds since the epoch."""
    digits = name.rpartition("/")[2].lstrip(".").partition("-")[0]
    return int(digits) / 1e9 if digits.isdecimal() else 0.0


def outline(span: Json) -> Json:
    """Return a span without its text. It keeps its place in the tree, its kind and its counts."""
    if "erased" in span:
        return span
    return span | {"attributes": span["outline"], "events": [], "resource": {}, "message": ""}


def erased(span: Json) -> Json:
    """Return only a span's place in the tree, which keeps it and its children from coming back."""
    return {"id": span["id"], "parent": span["parent"], "start": span["start"], "session": None, "erased": True}


def ancestry(span_id: str, spans: Mapping[str, Json]) -> list[Json]:
    """Return a span and those of its ancestors that are among `spans`, outermost first."""
    chain: dict[str, Json] = {}
    while span_id in spans and span_id not in chain:
        chain[span_id] = spans[span_id]
        span_id = spans[span_id]["parent"]
    return [*chain.values()][::-1]


def spans_of(sessions: Collection[str], trace_id: str, spans: Mapping[str, Json]) -> set[str]:
    """Return the ids of a trace's spans that belong to these sessions. One that names none goes with its trace."""

    def owner(span_id: str) -> str | None:
        """The outermost GenAI span decides. Without an id, it takes that of the nearest span around it, or inside."""
        chain = ancestry(span_id, spans)
        end = next((at + 1 for at, each in enumerate(chain) if each.get("operation")), len(chain))
        return next(filter(None, (each["session"] for each in [*reversed(chain[:end]), *chain[end:]])), None)

    owners = {span_id: owner(span_id) for span_id in spans}
    named = set(filter(None, owners.values()))
    takes_rest = trace_id in sessions or bool(named and named.issubset(sessions))
    return {span_id for span_id, name in owners.items() if (name in sessions if name else takes_rest)}


def _concerns(part: TracePart, sessions: set[str]) -> bool:
    return part.trace_id in sessions or not sessions.isdisjoint(part.sessions)
