"""This module names the subagents that have no `.meta.json`, from the calls that started them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from eventsink.disk.filesystem import FileSystem
from eventsink.disk.lines import lines_forward
from eventsink.events.values import Json
from eventsink.formats.claude_code.entries import ClaudeEntry
from eventsink.formats.common.fields import name_or_none, texts_of
from eventsink.formats.common.reading import MALFORMED

_DEFAULT_AGENT = "general-purpose"
_SIGNS = (b'"Task"', b'"Agent"', b'"agentId"')  # only a line with one of these is parsed


def with_agent_names(
    entries: Iterator[ClaudeEntry], main: Path, fs: FileSystem, names: dict[str, str | None]
) -> Iterator[ClaudeEntry]:
    """Yield the entries, with an `agent` on those of each subagent that a call in the main file started.

    The result that gives a subagent's id comes after the subagent's lines, so the file is searched ahead if need be.
    `names` collects what was found for each lane.
    """
    delegations = cache(lambda: _Delegations(main, fs))
    for entry in entries:
        shared = entry.shared
        if "agent_id" in shared and "agent" not in shared:
            lane = shared["agent_id"]
            if lane not in names and "message" in entry.line.value:
                names[lane] = delegations().agent_of(lane, entry.line.value)
            if agent := names.get(lane):
                shared["agent"] = agent
        yield entry


class _Delegations:
    """These are the types of the agents that a main file's calls started."""

    def __init__(self, main: Path, fs: FileSystem) -> None:
        self._by_call: dict[str, str] = {}
        self._by_lane: dict[str, str] = {}
        self._by_prompt: defaultdict[str, set[str]] = defaultdict(set)
        with suppress(FileNotFoundError), closing(fs.open(main, "read")) as file:
            for _, data in lines_forward(file, 0, file.stat()[0]):
                if any(sign in data for sign in _SIGNS):
                    with suppress(*MALFORMED, RecursionError):
                        self._note(json.loads(data))

    def agent_of(self, lane: str, first: Json) -> str | None:
        """Return the type of a lane's agent. Until a result names the lane, its `first` message tells its call."""
        if lane in self._by_lane:
            return self._by_lane[lane]
        with suppress(*MALFORMED):
            (agent,) = self._by_prompt["\n".join(texts_of(first["message"]["content"]))]
            return agent
        return None

    def _note(self, line: Json) -> None:
        for block in line["message"]["content"]:
            match block, line.get("toolUseResult"):
                case {"type": "tool_use", "name": "Task" | "Agent", "id": call_id, "input": dict(arguments)}, _:
                    agent = self._by_call[call_id] = name_or_none(arguments.get("subagent_type")) or _DEFAULT_AGENT
                    self._by_prompt[arguments.get("prompt", "")].add(agent)
                case {"tool_use_id": call_id}, {"agentId": str(lane)} if call_id in self._by_call:
                    self._by_lane.setdefault(lane, self._by_call[call_id])
