"""This module lays a session out as Codex's rollouts: its own, and those whose history it continues."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import Any

from eventsink.events.values import Json
from eventsink.formats.codex.entries import dig
from eventsink.formats.common.reading import SourceReader, derived_uuid
from eventsink.formats.common.restoring import RestorePlan, SessionToRestore, json_lines, lacks_header, safe_name


@dataclass
class _Rollout:
    """This is one file's lines. Only a file in which a reverted thread goes on has an id of its own."""

    header: Json
    lines: list[Json]
    own_id: str | None = None


def restore(session: SessionToRestore) -> RestorePlan:
    """Return the rollouts of a thread. A subagent is a thread of its own."""
    thread_id, rollouts = safe_name(session.meta.id), _rollouts(session)
    _name_reverted(rollouts)
    return RestorePlan(
        {_path(each, session): json_lines(each.lines) for each in reversed(rollouts)},
        ["codex", "resume", thread_id],
        is_subagent=any(dig(each.header, "source", "subagent") for each in rollouts if each.header["id"] == thread_id),
        continues=[each.header["id"] for each in rollouts if each.header["id"] != thread_id],
    )


def _rollouts(session: SessionToRestore) -> list[_Rollout]:
    """Split the entries into files. A header may also be a copy within a file, which starts none."""
    base_ids = {dig(entry.value, "payload", "history_base", "thread_id") for entry in session.entries}
    rollouts: list[_Rollout] = []
    own = None
    for line, _, inherited in session.entries:
        if header := _header(line):
            is_wanted = header["id"] == session.meta.id or header["id"] in base_ids
            is_new = all(each.header["id"] != header["id"] for each in rollouts)
            if (is_wanted and is_new) or line.get("ordinal") == _start(header):
                rollouts.append(_Rollout(header, []))
                own = rollouts[-1] if header["id"] == session.meta.id else own
        if rollouts:
            (rollouts[-1] if inherited or own is None else own).lines.append(line)
    if own is None:
        raise lacks_header(session)
    return rollouts


def _header(line: Json) -> Any:
    """Return the details on a header line, or None for another line. The first releases wrote no envelope."""
    details = line.get("payload") if line.get("type") == "session_meta" else None if "type" in line else line
    return details if dig(details, "id") and dig(details, "timestamp") else None


def _start(header: Json) -> int:
    return dig(header, "history_base", "end_ordinal_exclusive") or 0


def _name_reverted(rollouts: list[_Rollout]) -> None:
    """Give an id to each later file of a thread. Only its successor tells a file's id, so the last gets a new one."""
    threads = {each.header["id"] for each in rollouts}
    for index, rollout in enumerate(rollouts):
        header, earlier = rollout.header, rollouts[:index]
        if any(each.header["id"] == header["id"] for each in earlier):
            rollout.own_id = derived_uuid(rollout.lines[0])
        if (base_id := dig(header, "history_base", "thread_id")) not in threads:
            for base in [each for each in earlier if _start(each.header) < _start(header)][-1:]:
                base.own_id = base_id


def _path(rollout: _Rollout, session: SessionToRestore) -> str:
    """Return where a rollout is, or else the place that Codex gives it, which is named by local time."""
    thread_id, first = safe_name(rollout.header["id"]), rollout.lines[0]
    places = (f"{top}/rollout-*-{thread_id}*.jsonl*" for top in ("sessions/*/*/*", "archived_sessions"))
    for path in sorted(chain.from_iterable(map(session.folder.glob, places))):
        is_later_file = f"{thread_id}_" in path.name
        times = (line.value.get("timestamp") for line in SourceReader().lines(path, 1))
        if is_later_file == bool(rollout.own_id) and (not is_later_file or first["timestamp"] in times):
            return path.relative_to(session.folder).as_posix()
    began = datetime.fromisoformat(rollout.header["timestamp"]).astimezone()
    ids = f"{thread_id}_{safe_name(rollout.own_id)}" if rollout.own_id else thread_id
    return f"sessions/{began:%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S}-{ids}.jsonl"
