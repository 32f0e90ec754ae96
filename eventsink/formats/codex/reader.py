"""This module reads a Codex thread as a session: its header, the history that it continues, and its own lines."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from eventsink.errors import UnreadableSourceError
from eventsink.events import ContextSet, Event, SessionFinished, SessionStarted
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.formats.codex.entries import NAME, RolloutEntries, digest
from eventsink.formats.codex.files import COMPRESSED, RolloutHeader, bases
from eventsink.formats.codex.meter import PROVIDER
from eventsink.formats.codex.rollout import RolloutConverter, RolloutState
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import MALFORMED, SourceReader

_METADATA = ("cli_version", "originator", "model_provider", "forked_from_id", "agent_role", "agent_path")


def read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield the events of a rollout, after those of the files that it continues."""
    path = source.files[0]
    if path.suffix.lower() == COMPRESSED:
        raise UnreadableSourceError(
            f"{path} is compressed. Decompress it with `zstd -d`, keeping its name less the .zst, and import again."
        )
    header = RolloutHeader.read(path, reader.fs)
    if (started := _started(header, reader)) is None:
        for _ in RolloutEntries(path, header.thread_id, reader):  # only to report its bad lines
            pass
        return
    yield started

    earlier, end_state = bases(header, reader.fs), RolloutState()
    for base, end in earlier:
        rollout = RolloutConverter(
            base, _without_reporting(reader), end_state, is_inherited=base.thread_id != header.thread_id
        )
        yield from rollout.drafts(end)
        end_state = rollout.end_state
    rollout = RolloutConverter(header, reader, end_state)
    yield from rollout.drafts()
    reader.bad_lines.sort(key=lambda bad: (bad.file, bad.line))
    if rollout.last:
        yield from reader.convert(rollout.last.line, lambda _: _closing(header, rollout, len(earlier)))


def _started(header: RolloutHeader, reader: SourceReader) -> Draft | None:
    """Return the session's first event, or None if no line of the file can be read."""
    first = next(iter(RolloutEntries(header.path, header.thread_id, _without_reporting(reader))), None)
    if first is None:
        return None
    details = {name: header.detail(name) for name in _METADATA} | {"git_branch": header.detail("git", "branch")}
    fields: Json = {
        "uuid": digest(NAME, header.thread_id),
        "name": header.agent,
        "agent": header.agent,
        "workspace": header.detail("cwd"),
        "provider": PROVIDER,
        "parent_session_id": header.parent_id,
        "metadata": {NAME: {name: value for name, value in details.items() if value}},
    }
    for moment in (header.detail("timestamp"), first.ts and first.ts.isoformat()):
        with suppress(*MALFORMED):
            return to_draft(SessionStarted(ts=reader.time(moment or ""), **fields))
    return to_draft(SessionStarted(**fields))


def _closing(header: RolloutHeader, rollout: RolloutConverter, files_before: int) -> list[Event]:
    assert rollout.last
    last = replace(rollout.last, inherited=False)
    events = rollout.meter.running_total(last)
    if files_before or header.rollout_id != header.thread_id:
        # Set the context once, because the earlier history may have been imported later, or partly reverted.
        fields: Json = last.extra_fields(None) | {"uuid": digest(header.rollout_id, "history", files_before)}
        events.append(
            ContextSet(ranges=[message.uuid for message in rollout.context.messages], reason="history base", **fields)
        )
    if rollout.outcome:
        events.append(SessionFinished(status=rollout.outcome, **last.extra_fields(("finished", files_before))))
    return events


def _without_reporting(reader: SourceReader) -> SourceReader:
    """Return a reader whose bad lines are discarded, for lines that another read reports."""
    return SourceReader(reader.fs, reader.zone)
