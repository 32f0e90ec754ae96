"""This module reads a Codex thread as a session: its header, the history that it continues, and its own lines."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from eventsink.events import ContextSet, Event, SessionFinished, SessionStarted, SessionUpdated
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.formats.codex.entries import NAME, RolloutEntries, digest
from eventsink.formats.codex.files import RolloutHeader, bases, indexed_name
from eventsink.formats.codex.meter import PROVIDER
from eventsink.formats.codex.rollout import RolloutConverter, RolloutState
from eventsink.formats.common.codex_markup import SHELL_PREFIX
from eventsink.formats.common.fields import texts_of
from eventsink.formats.common.idle import is_idle
from eventsink.formats.common.importer import Source
from eventsink.formats.common.naming import first_words
from eventsink.formats.common.reading import MALFORMED, SourceReader
from eventsink.formats.common.translator import unless_only_bookkeeping
from eventsink.projections.meta import MESSAGE_TYPES

_METADATA = ("cli_version", "originator", "model_provider", "forked_from_id", "agent_role", "agent_path")


def read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield the events of a rollout, after those of the files that it continues. Bookkeeping alone gives none."""
    return unless_only_bookkeeping(_drafts(source, reader), _is_activity)


def _is_activity(fields: Json) -> bool:
    if fields.get("synthetic"):
        return isinstance(content := fields["content"], str) and content.startswith(SHELL_PREFIX)
    return fields["type"] in MESSAGE_TYPES or fields["type"] in ("usage", "compaction_boundary")


def _drafts(source: Source, reader: SourceReader) -> Iterator[Draft]:
    path = source.files[0]
    header = RolloutHeader.read(path, reader.fs)
    if (started := _started(header, reader)) is None:
        for _ in RolloutEntries(path, header.thread_id, reader):  # only to report its bad lines
            pass
        return
    yield started
    # Again, for a log whose header came from version 1 or from an import of usage alone.
    yield _update(started, program=NAME)
    yield _update(started, metadata=started.fields["metadata"])

    earlier, end_state = bases(header, reader.fs), RolloutState()
    prompt = None
    for base, end in earlier:
        rollout = RolloutConverter(
            base, _without_reporting(reader), end_state, is_inherited=base.thread_id != header.thread_id
        )
        yield from rollout.drafts(end)
        end_state, prompt = rollout.end_state, prompt or rollout.first_prompt
    rollout = RolloutConverter(header, reader, end_state)

    def own_drafts() -> Iterator[Draft]:
        yield from rollout.drafts()
        reader.bad_lines.sort(key=lambda bad: (bad.file, bad.line))
        yield from _names(header, started, prompt or rollout.first_prompt, rollout, reader)
        if rollout.last:
            yield from reader.convert(rollout.last.line, lambda _: _closing(header, rollout, len(earlier)))

    yield from own_drafts()
    if rollout.first_prompt:
        reader.read_on = own_drafts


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
        "program": NAME,
        "parent_session_id": header.parent_id,
        "metadata": {NAME: {name: value for name, value in details.items() if value}}
        | ({"branch": branch} if (branch := details["git_branch"]) else {}),
    }
    for moment in (header.detail("timestamp"), first.ts and first.ts.isoformat()):
        with suppress(*MALFORMED):
            return to_draft(SessionStarted(ts=reader.time(moment or ""), **fields))
    return to_draft(SessionStarted(**fields))


def _update(at: Draft, *version: str, **details: Any) -> Draft:
    """Return a change of details that has the time of the event `at`, so that it is no new activity."""
    fields = to_draft(SessionUpdated(uuid=digest(NAME, "details", details, *version), **details)).fields
    return Draft(fields | {"ts": at.fields["ts"]}, at.ts_given)


def _names(
    header: RolloutHeader, started: Draft, prompt: Draft | None, rollout: RolloutConverter, reader: SourceReader
) -> Iterator[Draft]:
    """Yield the thread's names, the best last: the person's words or the subagent's name, and then any title."""
    if header.agent:
        yield _update(started, name=header.agent)
    elif prompt and (words := first_words(" ".join(texts_of(prompt.fields["content"])))):
        yield _update(prompt if prompt.ts_given else started, name=words)
    if renamed := rollout.renamed:
        name = renamed.payload["thread_name"]
        yield to_draft(SessionUpdated(name=name, **renamed.extra_fields("last name")))
    if not header.agent and (indexed := indexed_name(header, reader.fs)):
        yield _update(started, indexed[1], name=indexed[0])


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
    elif rollout.latest and is_idle(rollout.latest.timestamp()):
        fields = last.extra_fields(("idle", files_before)) | {"ts": rollout.latest}
        events.append(SessionFinished(status="interrupted" if rollout.is_unfinished else "completed", **fields))
    return events


def _without_reporting(reader: SourceReader) -> SourceReader:
    """Return a reader whose bad lines are discarded, for lines that another read reports."""
    return SourceReader(reader.fs, reader.zone)
