"""The model's context, as compactions and rollbacks reshape it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from eventsink.events import CompactionBoundary, ContextSet, Event, Message, ToolResult
from eventsink.events.values import Json
from eventsink.formats.codex import items, tools
from eventsink.formats.codex.entries import RolloutEntry, digest, text


class Place(NamedTuple):
    """A message in the context. A user's has `words`, a digest by which it is known in a replacement history."""

    uuid: str
    starts_turn: bool = False
    words: str | None = None
    rollout_id: str | None = None


class Context:
    """One file's view of `places`, which begin with those of the files that it continues."""

    def __init__(self, rollout_id: str, places: Iterable[Place]) -> None:
        self._rollout_id, self.places = rollout_id, list(places)

    def add(self, item: Json, uuid: str) -> None:
        self.places.append(self._place(item, uuid))

    def compact(self, entry: RolloutEntry, tokens_before: int | None) -> tuple[list[Event], list[Place]]:
        """The events that make the context the replacement history, and its places once they are stored."""
        summary, history = text(entry.payload, "message"), entry.payload.get("replacement_history")
        # An event may name only this file's messages: it must read the same whether or not a parent file is there.
        own = [place for place in self.places if place.words and place.rollout_id == self._rollout_id]
        prompts = []
        if history is None:  # older releases keep the prompts, and write only the summary
            prompts = [place for place in own if place.starts_turn]
            history = [{"type": "message", "role": "user", "content": summary or ""}]
        kept, originals = {place.uuid for place in prompts}, defaultdict[str | None, list[Place]](list)
        for place in own:
            originals[place.words].append(place)

        added: list[Event] = []
        places, summary_uuid = [], None
        for index, item in reversed(list(enumerate(history))):  # what is kept is the newest
            fields = entry.further(index)
            place = self._place(item, fields["uuid"])
            if summary_uuid is None and _is_summary(item, summary):
                summary_uuid, place = place.uuid, Place(place.uuid)
            if originals[place.words]:
                place = originals[place.words].pop()
                kept.add(place.uuid)
            else:
                added.append(_replacement(item, fields))
            places.append(place)

        places = prompts + places[::-1]
        order = [place.uuid for place in places]
        boundary = CompactionBoundary(
            summary_uuid=summary_uuid,
            kept_uuids=[uuid for uuid in order if uuid in kept] or None,
            tokens_before=tokens_before,
            **entry.main(),
        )
        # A boundary puts the summary first, and Codex puts it last.
        arrangement = ContextSet(ranges=[*order], reason="replacement history", **entry.further("order"))
        return [boundary, *added[::-1], arrangement], places

    def roll_back(self, entry: RolloutEntry) -> tuple[list[Event], list[Place]]:
        """The last turns leave the context."""
        starts = [index for index, place in enumerate(self.places) if place.starts_turn]
        count = entry.payload["num_turns"]
        if count <= 0 or not starts:
            return [], self.places
        cut = starts[-min(count, len(starts))]
        gone = ContextSet(remove=[place.uuid for place in self.places[cut:]], reason="rolled back", **entry.main())
        return [gone], self.places[:cut]

    def _place(self, item: Json, uuid: str) -> Place:
        if item.get("type") != "message" or item["role"] != "user":
            return Place(uuid, item.get("type") in items.FROM_OTHER_AGENTS)
        return Place(uuid, items.is_prompt(item), digest(item["content"]), self._rollout_id)


def _is_summary(item: Json, summary: str | None) -> bool:
    if item["type"] == "message":
        return summary is not None and items.content(item["content"]) == summary
    return item["type"] in items.SUMMARIES


def _replacement(item: Json, fields: Json) -> Event:
    if item["type"] in tools.RESULTS and item.get("call_id"):
        return ToolResult(tool_call_id=item["call_id"], content=tools.output_of(item), **fields)
    if item["type"] in tools.CALLS and item["type"] not in tools.HOSTED:
        return Message(role="assistant", content=[tools.tool_call(item, fields["uuid"])], synthetic=True, **fields)
    return items.message(item, None, fields | {"synthetic": True})
