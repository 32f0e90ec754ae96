"""This module finds which `Usage` events in a saved transcript are for responses that are not counted yet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from eventsink.compat.transcripts.view import TranscriptView
from eventsink.events.codec import Draft
from eventsink.events.values import Json
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.session.context import RecordOrDraft, content_hash, fields_of, says_the_same
from eventsink.session.fill import Find


class SavedUsage(NamedTuple):
    """A saved usage is a `Usage` in a transcript, with its reply. `is_old` says that its message was stored before."""

    draft: Draft
    reply: Json | None
    is_old: bool

    def linked_to(self, message_uuid: str | None) -> Draft:
        link = {"message_uuid": message_uuid} if message_uuid else {}
        return self.draft._replace(fields=self.draft.fields | link)

    def to_draft(self, find: Find) -> Draft:
        """Return the usage linked to its reply.

        A usage that is already stored keeps its link, so that the engine recognises it and refuses changed figures.
        """
        if stored := find(self.draft.fields["uuid"]):
            return self.linked_to(stored.get("message_uuid"))
        return self.linked_to(self.reply["uuid"] if self.reply else None)


def saved_usages(drafts: Sequence[Draft], placed: Sequence[RecordOrDraft]) -> Iterator[SavedUsage]:
    """Yield each usage among `drafts` with its reply: the message that it names, or else the reply that it follows.

    `placed` holds the stored record or the new draft for each of the other drafts, in order.
    """
    entries = (draft for draft in drafts if draft.fields["type"] != "usage")
    by_uuid = {draft.fields["uuid"]: each for draft, each in zip(entries, placed, strict=True)}
    rest = iter(placed)
    reply: RecordOrDraft | None = None
    message: RecordOrDraft | None = None
    for draft in drafts:
        fields = draft.fields
        if fields["type"] != "usage":
            each = next(rest)
            message = each if fields["type"] in MESSAGE_TYPES else message
            reply = each if fields.get("role") == "assistant" else reply
            continue
        owner = by_uuid.get(fields["message_uuid"]) if "message_uuid" in fields else reply
        yield SavedUsage(draft, fields_of(owner) if owner else None, not isinstance(owner or message, Draft))


def uncounted(saved: Sequence[SavedUsage], current: Sequence[Json], view: TranscriptView, find: Find) -> list[Draft]:
    """Return the drafts of the saved usages, without those that repeat a stored usage under a new uuid.

    A usage that the caller has built again is recognised by its figures and by the content of its reply.
    """
    drafts = {usage.draft.fields["uuid"]: usage.to_draft(find) for usage in saved}
    candidates = [usage for usage in saved if usage.is_old and not find(usage.draft.fields["uuid"])]
    if not candidates:
        return list(drafts.values())
    candidates.reverse()  # newest first, as the log is read
    replies = {record["uuid"]: record for record in [*current, *(c.reply for c in candidates if c.reply)]}
    # A window may have cut a usage off from its reply, which can then be anywhere.
    oldest = min(record["seq"] for record in replies.values()) if all(c.reply for c in candidates) else 0
    stored: defaultdict[int | None, list[Json]] = defaultdict(list)
    for record in takewhile(lambda record: record["seq"] > oldest, view.history_backward()):
        if record["type"] == "usage" and record["uuid"] not in drafts:
            reply = replies.get(record.get("message_uuid"))
            stored[content_hash(reply) if reply else None].append(record)
    for usage in sorted(candidates, key=lambda usage: usage.reply is None):
        for records in [stored[content_hash(usage.reply)]] if usage.reply else stored.values():
            if _remove_match(usage, records, find):
                drafts.pop(usage.draft.fields["uuid"], None)
                break
    return list(drafts.values())


def _remove_match(usage: SavedUsage, records: list[Json], find: Find) -> bool:
    for index, record in enumerate(records):
        if says_the_same(usage.linked_to(record.get("message_uuid")), record, find):
            del records[index]
            return True
    return False
