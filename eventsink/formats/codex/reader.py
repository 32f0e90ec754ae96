"""A thread's session: its header, the history that it continues, and its own lines."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from eventsink.errors import UnreadableSourceError
from eventsink.events import ContextSet, Event, SessionFinished, SessionStarted
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.formats.codex.entries import NAME, RolloutEntries, digest
from eventsink.formats.codex.files import COMPRESSED, Header, bases
from eventsink.formats.codex.meter import PROVIDER
from eventsink.formats.codex.rollout import Handover, Rollout
from eventsink.formats.common.format import Source
from eventsink.formats.common.reading import MALFORMED, SourceReader

_METADATA = ("cli_version", "originator", "model_provider", "forked_from_id", "agent_role", "agent_path")


def read(source: Source, reading: SourceReader) -> Iterator[Draft]:
    path = source.files[0]
    if path.suffix.lower() == COMPRESSED:
        raise UnreadableSourceError(
            f"{path} is compressed. Decompress it with `zstd -d`, keeping its name less the .zst, and import again."
        )
    header = Header.read(path, reading.fs)
    if (started := _started(header, reading)) is None:
        for _ in RolloutEntries(path, header.thread_id, reading):  # only to note its bad lines
            pass
        return
    yield started

    earlier, handover = bases(header, reading.fs), Handover()
    for base, end in earlier:
        rollout = Rollout(base, _aside(reading), handover, is_inherited=base.thread_id != header.thread_id)
        yield from rollout.drafts(end)
        handover = rollout.handover
    rollout = Rollout(header, reading, handover)
    yield from rollout.drafts()
    reading.bad_lines.sort(key=lambda bad: (bad.file, bad.line))
    if rollout.last:
        yield from reading.convert(rollout.last.line, lambda _: _closing(header, rollout, len(earlier)))


def _started(header: Header, reading: SourceReader) -> Draft | None:
    """None for a file without one line that can be read."""
    first = next(iter(RolloutEntries(header.path, header.thread_id, _aside(reading))), None)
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
            return to_draft(SessionStarted(ts=reading.time(moment or ""), **fields))
    return to_draft(SessionStarted(**fields))


def _closing(header: Header, rollout: Rollout, files_before: int) -> list[Event]:
    assert rollout.last
    last = replace(rollout.last, inherited=False)
    events = rollout.meter.running_total(last)
    if files_before or header.rollout_id != header.thread_id:
        # Stored once. The earlier history may have been imported after this file's lines, or reverted in part.
        fields: Json = last.further(None) | {"uuid": digest(header.rollout_id, "history", files_before)}
        events.append(
            ContextSet(ranges=[place.uuid for place in rollout.context.places], reason="history base", **fields)
        )
    if rollout.outcome:
        events.append(SessionFinished(status=rollout.outcome, **last.further(("finished", files_before))))
    return events


def _aside(reading: SourceReader) -> SourceReader:
    """For lines whose faults are reported elsewhere."""
    return SourceReader(reading.fs, reading.zone)
