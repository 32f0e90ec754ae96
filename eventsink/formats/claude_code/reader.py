"""Reading a session's files."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain

from eventsink.events import Event, SessionFinished, SessionStarted, SessionUpdated
from eventsink.events.codec import Draft, from_record, to_draft
from eventsink.events.values import Json
from eventsink.formats._format import Source
from eventsink.formats._reading import Reading, derived_uuid
from eventsink.formats.claude_code.entries import Entry, interleaved, main_entries
from eventsink.formats.claude_code.files import NAME
from eventsink.formats.claude_code.inheritance import mark_older_copies, named_parent
from eventsink.formats.claude_code.translator import Translator

_LOOKAHEAD = 200


def read(source: Source, reading: Reading) -> Iterator[Draft]:
    main, *subagents = source.files
    own = mark_older_copies(main_entries(main, reading)) if reading.fs.stamp(main) else iter(())
    entries = interleaved(own, subagents, reading)
    head = _up_to_a_workspace(entries)
    if not head:
        return
    yield _started(source.session_id, head)
    translator, parent, latest, last_uuid = Translator(), None, "", None
    for line, shared in chain(head, entries):
        if "uuid" in line.value and "agent_id" not in shared:
            last_uuid = line.value["uuid"]
            if origin := named_parent(line.value, source.session_id):
                shared["inherited"] = True
                if origin != parent:
                    parent = origin
                    yield to_draft(SessionUpdated(uuid=derived_uuid("parent", parent), parent_session_id=parent))
        if latest := max(latest, shared.get("ts", "")):
            shared.setdefault("ts", latest)
        yield from reading.convert_fields(line, partial(translator.translate, shared=shared))
    yield from (to_draft(from_record(usage)) for usage in translator.responses.close_all())
    if translator.ending:
        finished = SessionFinished(uuid=derived_uuid("finished", last_uuid), **translator.ending)
        yield _timed(finished, latest)


def _up_to_a_workspace(entries: Iterator[Entry]) -> list[Entry]:
    head = []
    for entry in entries:
        head.append(entry)
        if "cwd" in entry.line.value or len(head) == _LOOKAHEAD:
            break
    return head


def _started(session_id: str, head: list[Entry]) -> Draft:
    """The workspace is part of the uuid, so that a file which was first read before it had one gets it later."""
    cwd = head[-1].line.value.get("cwd")
    details: Json = {"workspace": cwd} if isinstance(cwd, str) else {}
    started = SessionStarted(uuid=derived_uuid(NAME, session_id, details), **details)
    return _timed(started, next((entry.shared["ts"] for entry in head if "ts" in entry.shared), ""))


def _timed(event: Event, ts: str) -> Draft:
    return Draft(to_draft(event).fields | {"ts": ts}, True) if ts else to_draft(event)
