"""This module reads a Claude Code session's files as events."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from eventsink.events import Event, SessionFinished, SessionStarted, SessionUpdated
from eventsink.events.codec import Draft, from_record, to_draft
from eventsink.events.values import Json
from eventsink.formats.claude_code.agent_names import with_agent_names
from eventsink.formats.claude_code.details import DetailFinder
from eventsink.formats.claude_code.entries import ClaudeEntry, interleaved, main_entries
from eventsink.formats.claude_code.files import NAME, OUTPUT_FOLDER
from eventsink.formats.claude_code.inheritance import mark_older_copies, named_parent
from eventsink.formats.claude_code.summaries import summaries_beside
from eventsink.formats.claude_code.translator import EntryTranslator
from eventsink.formats.common.importer import Source
from eventsink.formats.common.output_files import OutputFiles
from eventsink.formats.common.reading import SourceReader, derived_uuid

_LOOKAHEAD = 200


def read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield the events of a session and its subagents, in order of time."""
    return _SessionFiles(source, reader).first_pass()


class _SessionFiles:
    """This reads a session's files, and remembers enough to read on when they gain lines."""

    def __init__(self, source: Source, reader: SourceReader) -> None:
        self._reader, (self._main, *others) = reader, source.files
        folder = self._main.parent / source.session_id / OUTPUT_FOLDER
        self._outputs = OutputFiles(NAME, folder, [file for file in others if file.is_relative_to(folder)], reader)
        self._subagents = [file for file in others if not file.is_relative_to(folder)]
        self._converter = SessionConverter(source.session_id)
        self._details = DetailFinder(summaries_beside(self._main, reader.fs))
        self._lane_of_entry: dict[Any, str | None] = {}
        self._agent_of_lane: dict[str, str | None] = {}
        self._has_own_reply = False

    def first_pass(self) -> Iterator[Draft]:
        entries = self._with_subagents(mark_older_copies(self._main_entries()))
        if not (head := _up_to_a_workspace(entries)):
            return
        header = started(self._converter.session_id, head)
        yield header._replace(fields=header.fields | {"program": NAME})
        yield from self._drafts(chain(head, entries), began=header.fields["ts"] if header.ts_given else "")
        if "workspace" in header.fields and self._has_own_reply:  # until then, later lines can change earlier events
            self._reader.read_on = lambda: self._drafts(self._with_subagents(self._main_entries()))

    def _main_entries(self) -> Iterator[ClaudeEntry]:
        exists = self._reader.fs.stamp(self._main)
        return main_entries(self._main, self._reader, self._lane_of_entry) if exists else iter(())

    def _with_subagents(self, own: Iterator[ClaudeEntry]) -> Iterator[ClaudeEntry]:
        entries = interleaved(own, self._subagents, self._reader)
        return with_agent_names(entries, self._main, self._reader.fs, self._agent_of_lane)

    def _drafts(self, entries: Iterator[ClaudeEntry], began: str = "") -> Iterator[Draft]:
        converter, outputs = self._converter, self._outputs
        for entry in entries:
            for draft in (drafts := converter.drafts(entry, self._reader)):
                yield draft
                if outputs.unread and draft.fields["type"] == "tool_result":
                    yield from outputs.of_result(draft.fields)
            yield from self._details.updates(entry, drafts)
            self._has_own_reply = self._has_own_reply or _is_own_reply(entry)
        yield from outputs.remaining(began)
        yield from converter.closing(self._details.status)


def _is_own_reply(entry: ClaudeEntry) -> bool:
    return entry.line.value.get("type") == "assistant" and entry.shared.keys().isdisjoint(("agent_id", "inherited"))


class SessionConverter:
    """A session converter turns entries into events one at a time, from files or from a running session."""

    def __init__(self, session_id: str) -> None:
        self.session_id, self.translator = session_id, EntryTranslator()
        self._parent: str | None = None
        self._latest, self._last_uuid = "", None

    def drafts(self, entry: ClaudeEntry, reader: SourceReader) -> list[Draft]:
        """Return the events for the next entry, after a link to the parent if the entry names a new one."""
        (line, shared), links = entry, []
        if "uuid" in line.value and "agent_id" not in shared:
            self._last_uuid = line.value["uuid"]
            if origin := named_parent(line.value, self.session_id):
                shared["inherited"] = True
                if origin != self._parent:
                    self._parent = origin
                    links.append(to_draft(forked_from(origin)))
        if "ts" in shared:
            if shared["ts"] > self._latest:
                self._latest = shared["ts"]
        elif self._latest:
            shared["ts"] = self._latest
        return links + reader.convert_fields(line, partial(self.translator.translate, shared=shared))

    def closing(self, fallback: Callable[[str], str | None] | None = None) -> Iterator[Draft]:
        """Yield the events that are due if no more entries come: pending usages and the final status.

        If the entries give no status, `fallback` may give one from the time of the latest.
        """
        yield from (to_draft(from_record(usage)) for usage in self.translator.responses.close_all())
        if ending := self.translator.ending:
            yield _timed(SessionFinished(uuid=derived_uuid("finished", self._last_uuid), **ending), self._latest)
        elif fallback and (status := fallback(self._latest)):
            yield _timed(SessionFinished(uuid=derived_uuid(status, self._last_uuid), status=status), self._latest)


def forked_from(parent: str) -> SessionUpdated:
    """Return the event that names a session's parent."""
    return SessionUpdated(uuid=derived_uuid("parent", parent), parent_session_id=parent)


def _up_to_a_workspace(entries: Iterator[ClaudeEntry]) -> list[ClaudeEntry]:
    head = []
    for entry in entries:
        head.append(entry)
        if "cwd" in entry.line.value or len(head) == _LOOKAHEAD:
            break
    return head


def started(session_id: str, head: list[ClaudeEntry]) -> Draft:
    """Return the `SessionStarted` for a session whose first entries are `head`.

    The workspace is part of the uuid. If a file is first imported before it names a workspace, a later import adds it.
    """
    cwd = head[-1].line.value.get("cwd")
    details: Json = {"workspace": cwd} if isinstance(cwd, str) else {}
    event = SessionStarted(uuid=derived_uuid(NAME, session_id, details), **details)
    return _timed(event, next((entry.shared["ts"] for entry in head if "ts" in entry.shared), ""))


def _timed(event: Event, ts: str) -> Draft:
    return Draft(to_draft(event).fields | {"ts": ts}, True) if ts else to_draft(event)
