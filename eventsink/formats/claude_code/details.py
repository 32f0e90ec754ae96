"""This module works out an imported session's name, its git branch, and a status where the transcript gives none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import datetime
from enum import IntEnum

from eventsink.events import SessionUpdated
from eventsink.events.codec import Draft, to_draft
from eventsink.events.lifecycle import EMPTY
from eventsink.events.values import Json
from eventsink.formats.claude_code.entries import ClaudeEntry
from eventsink.formats.claude_code.summaries import Summary, summary_in
from eventsink.formats.common.claude_markup import split_markup, typed_command
from eventsink.formats.common.fields import texts_of
from eventsink.formats.common.idle import is_idle
from eventsink.formats.common.naming import first_words
from eventsink.formats.common.reading import derived_uuid
from eventsink.projections.origin import NO_BRANCH


class _NameRank(IntEnum):
    NONE = 0
    LOCAL_COMMAND = 1  # such as `/clear`, which no model sees
    PROMPT = 2
    SUMMARY = 3
    TITLE = 4


class DetailFinder:
    """A detail finder follows a session's entries, and adds an update whenever its name or branch changes.

    Each update comes at the line that causes it and is numbered. So part of a file gives the first few of the same
    updates, and a log that gains an earlier one also gains the later ones again.
    """

    def __init__(self, summaries: Mapping[str, Summary]) -> None:
        self._summaries, self._uuids = summaries, set[str]()
        self._rank, self._name, self._renames = _NameRank.NONE, "", 0
        self._branches: list[str] = []
        self._has_prompt = self._has_main_lane = self._has_conversation = False

    def updates(self, entry: ClaudeEntry, drafts: list[Draft]) -> Iterator[Draft]:
        """Yield the updates that follow from an entry and its events."""
        value, shared = entry.line.value, entry.shared
        if "agent_id" in shared:
            self._has_conversation = True
            return
        for fields, _ in drafts:
            if fields["type"] == "message":
                if is_spoken := not fields.get("synthetic"):
                    self._has_main_lane = self._has_conversation = True
                if self._rank < _NameRank.PROMPT and fields["role"] == "user" and (is_spoken or _may_be_typed(value)):
                    yield from self._name_from_message(fields)
            elif fields["type"] == "session_updated" and "name" in fields:
                self._rank = _NameRank.TITLE
                if self._renames:  # an older import stored the title, and the updates before this come after that
                    yield from self._rename(fields["name"], _NameRank.TITLE, shared)
        if type(uuid := value.get("uuid")) is str:
            self._uuids.add(uuid)
            if uuid in self._summaries:
                yield from self._rename(self._summaries[uuid].title, _NameRank.SUMMARY, shared)
        elif (summary := summary_in(value)) and summary[0] in self._uuids:
            yield from self._rename(summary[1], _NameRank.SUMMARY, shared)
        branch = value.get("gitBranch")
        if type(branch) is str and branch not in NO_BRANCH and [branch] != self._branches[-1:]:
            self._branches.append(branch)
            yield _update(("branch", branch, len(self._branches)), shared, metadata={"branch": branch})

    def status(self, latest: str) -> str | None:
        """Return the status of a session that holds no conversation, or that broke off long ago, at `latest`."""
        if not self._has_conversation:
            return EMPTY
        if latest and is_idle(datetime.fromisoformat(latest).timestamp()):
            return "interrupted" if self._has_main_lane else "completed"
        return None

    def _name_from_message(self, message: Json) -> Iterator[Draft]:
        texts, is_prompt = texts_of(message["content"]), not message.get("synthetic")
        parts = [split_markup(text) for text in texts]
        elements = [element for found, _ in parts for element in found]
        command, words = typed_command(elements), "\n".join(rest for _, rest in parts if rest.strip())
        is_default = is_prompt and any(texts) and not self._has_prompt and not self._name  # the log names itself by it
        self._has_prompt |= is_prompt and any(texts)
        if command:
            rank = _NameRank.PROMPT if is_prompt and command.startswith("/") else _NameRank.LOCAL_COMMAND
            if rank > self._rank:
                yield from self._rename(first_words(command), rank, message)
        elif is_default and words and not elements:
            self._rank = _NameRank.PROMPT
        elif is_prompt and words:
            yield from self._rename(first_words(words), _NameRank.PROMPT, message)
        elif is_default:  # it is all markup
            self._renames += 1
            yield _update(("name", "", self._renames), message, name="")

    def _rename(self, name: str, rank: _NameRank, shared: Json) -> Iterator[Draft]:
        if rank >= self._rank:
            self._rank = rank
            if name != self._name:
                self._name, self._renames = name, self._renames + 1
                yield _update(("name", name, self._renames), shared, name=name)


def _may_be_typed(entry: Json) -> bool:
    return not (entry.get("isMeta") or entry.get("isCompactSummary"))


def _update(identity: tuple[object, ...], shared: Json, **details: object) -> Draft:
    fields = to_draft(SessionUpdated.model_validate({"uuid": derived_uuid(ascii(identity))} | details)).fields
    return Draft(fields | {"ts": shared["ts"]}, True) if "ts" in shared else Draft(fields, False)
