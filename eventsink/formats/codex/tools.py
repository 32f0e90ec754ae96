"""This module converts tool calls and their results, and works out the status and timing of each call."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from eventsink.events import Approval, Audit, Event, Image, Message, SideEffect, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.formats.codex import items
from eventsink.formats.codex.entries import RolloutEntry, dig, text
from eventsink.formats.common.codex_markup import wrapped_output

Status = Literal["ok", "error", "interrupted", "rejected"]

HOSTED = ("web_search_call", "image_generation_call")  # run by the provider, so one item is both call and result
CALLS = frozenset({"function_call", "custom_tool_call", "local_shell_call", "tool_search_call", *HOSTED})
RESULTS = frozenset({"function_call_output", "custom_tool_call_output", "tool_search_output"})
REPORTS = ("item_completed", "exec_command_end", "patch_apply_end", "mcp_tool_call_end", "dynamic_tool_call_response")

_READERS = ("web_search", "tool_search", "view_image", "read_file", "list_dir", "grep_files")
_SIDE_EFFECTS: dict[str, SideEffect] = {"apply_patch": "mutating", **dict.fromkeys(_READERS, "read_only")}
_STATUSES: dict[str, Status] = {"failed": "error", "incomplete": "interrupted", "declined": "rejected"}

_TIME_TO_APPROVE, _SHORTEST_RUN = timedelta(seconds=1), timedelta(milliseconds=1)

# A result has no status field. These patterns match the text that Codex puts before the tool's output.
_PREAMBLE_LENGTH = 2000
_EXIT_CODE = re.compile(r"^(?:Process exited with code|Exit code:) (-?\d{1,12})$", re.MULTILINE)
_WALL_TIME = re.compile(r"^Wall time:? (\d{1,9}(?:\.\d+)?) seconds$", re.MULTILINE)
_HAS_PREAMBLE = ("Chunk ID: ", "Exit code: ", "Wall time", "Command: ", "Script ")
_REFUSED = re.compile(r"(?:exec command |patch |exec_command failed.*)?rejected by user|user rejected MCP tool call")
_ABORTED = re.compile(r"aborted$|(?:Wall time: .*\n)?aborted by user|user cancelled MCP tool call")
_FAILED = re.compile(
    r"(?:exec_command|write_stdin|apply_patch verification) failed|failed to parse function arguments|failed in sandbox"
    r"|execution error: |unsupported (?:custom tool )?call: |tool call error: |patch rejected: |Script failed\n"
)


@dataclass(frozen=True, slots=True)
class _CallOutcome:
    """This is what is known so far of how a call went."""

    status: Status = "ok"
    exit_code: int | None = None
    duration: timedelta | None = None
    finished_at: datetime | None = None


class ToolConverter:
    """A tool converter makes the events for calls and results, and remembers the calls that have no result yet."""

    def __init__(self) -> None:
        self._open: dict[str, _CallOutcome] = {}
        self._latest_call: str | None = None
        self.may_ask = True  # whether a call can wait for the person's approval

    def call(self, entry: RolloutEntry, model: str | None) -> list[Event]:
        """Return the message for a tool call, and its result too if the provider ran the tool."""
        item, call = entry.payload, tool_call(entry.payload, entry.uuid)
        events: list[Event] = [Message(role="assistant", content=[call], model=model, **entry.main_fields())]
        if entry.kind not in HOSTED:
            self._open[call.id], self._latest_call = _CallOutcome(), call.id
            return events
        picture = [Image(media_type="image/png", data=item["result"])] if item.get("result") else None
        outcome = _CallOutcome(status=_STATUSES.get(item.get("status") or "", "ok"))
        return [*events, _result(call.id, picture, outcome, entry.extra_fields("result"))]

    def report(self, entry: RolloutEntry) -> list[Event]:
        """Take a call's status and timing from a line that Codex wrote for its display. This gives no events."""
        note = entry.payload
        item = note["item"] if entry.kind == "item_completed" else note
        call_id = text(item, "call_id") or text(item, "id")
        if call_id is None or call_id not in self._open:
            return []
        has_failed = item.get("success") is False or dig(item, "result", "Err") or dig(item, "result", "Ok", "isError")
        started, finished = note.get("started_at_ms"), note.get("completed_at_ms")
        duration = timedelta(milliseconds=finished - started) if started and finished else None
        running = timedelta(0)
        if measured := item.get("duration"):  # either figure can leave out part of the run
            running = timedelta(seconds=measured["secs"], microseconds=measured["nanos"] / 1000)
            duration = max(duration or running, running)
        if self.may_ask and duration and duration - running > _TIME_TO_APPROVE:
            duration = running if running >= _SHORTEST_RUN else None
        self._open[call_id] = replace(
            self._open[call_id],
            status=_STATUSES.get(item.get("status") or "", "error" if has_failed else "ok"),
            exit_code=item.get("exit_code"),
            duration=duration,
            finished_at=datetime.fromtimestamp(finished / 1000, UTC) if finished else entry.ts,
        )
        return []

    def result(self, entry: RolloutEntry) -> list[Event]:
        """Return the event for a tool's output, after an `Approval` if the user refused the call."""
        item = entry.payload
        call_id = text(item, "call_id") or (self._latest_call if entry.kind == "tool_search_output" else None)
        output = output_of(item)
        if call_id is None:  # output that answers no call
            return [Message(role="user", content=output, synthetic=True, **entry.main_fields())]
        first_block = output[0] if isinstance(output, list) and output else None
        result_text = output if isinstance(output, str) else getattr(first_block, "text", "")
        outcome = _with_result_text(self._open.pop(call_id, _CallOutcome()), result_text)
        if dig(item, "output", "success") is False and outcome.status == "ok":
            outcome = replace(outcome, status="error")
        if isinstance(output, str) and (wrapped := wrapped_output(output)):
            output = wrapped[0]
        result = _result(
            call_id, output, replace(outcome, finished_at=outcome.finished_at or entry.ts), entry.main_fields()
        )
        if _REFUSED.match(result_text[:_PREAMBLE_LENGTH]):
            return [
                Approval(tool_call_id=call_id, decision="rejected", by="user", **entry.extra_fields("approval")),
                result,
            ]
        return [result]

    def review(self, entry: RolloutEntry) -> list[Event]:
        """Return the `Approval` for a verdict of Codex's automatic reviewer."""
        verdict = entry.payload
        if verdict.get("status") not in ("approved", "denied", "timed_out"):
            return []
        call_id, is_approved = verdict.get("target_item_id") or verdict["id"], verdict["status"] == "approved"
        if not is_approved and call_id in self._open:
            self._open[call_id] = replace(self._open[call_id], status="rejected")
        fields = {"tool_call_id": call_id, "by": "guardian", "reason": verdict.get("rationale"), **entry.main_fields()}
        return [Approval(decision="approved" if is_approved else "rejected", **fields)]


def tool_call(item: Json, spare_id: str) -> ToolCall:
    """Return the block for a call item. `spare_id` is used if the item has no id."""
    name = item.get("name") or item["type"].removesuffix("_call")
    if (namespace := item.get("namespace") or "").startswith("mcp__"):
        name = f"{namespace.rstrip('_')}__{name.lstrip('_')}"
    arguments = next((item[key] for key in ("arguments", "input", "action", "revised_prompt") if key in item), None)
    if item["type"] == "function_call" and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # models do write broken JSON
            arguments = json.loads(arguments)
    call_id = item.get("call_id") or item.get("id") or spare_id
    return ToolCall(id=call_id, name=name, arguments=arguments, side_effect=_SIDE_EFFECTS.get(name))


def output_of(item: Json) -> Any:
    """Return the content of a result item."""
    if item["type"] == "tool_search_output":
        return {"tools": item.get("tools")}
    output = item["output"]
    return items.content(output["content"] if isinstance(output, dict) else output)


def _with_result_text(outcome: _CallOutcome, result_text: str) -> _CallOutcome:
    """Return `outcome` with the status, exit code and duration that the text of the result gives."""
    opening = result_text[:_PREAMBLE_LENGTH]
    code, seconds = _measurements(result_text)
    status = outcome.status
    if _REFUSED.match(opening):
        status = "rejected"
    elif _ABORTED.match(opening):
        status = "interrupted"
    elif status == "ok" and (code or outcome.exit_code or _FAILED.match(opening)):
        status = "error"
    duration = timedelta(seconds=seconds) if outcome.duration is None and seconds is not None else outcome.duration
    return _CallOutcome(status, outcome.exit_code or code, duration, outcome.finished_at)


def _measurements(result_text: str) -> tuple[int | None, float | None]:
    """Return a command's exit code and its running time in seconds, where its output states them."""
    if result_text.startswith(_HAS_PREAMBLE):
        preamble = result_text[:_PREAMBLE_LENGTH].partition("Output:")[0]
        code, wall = _EXIT_CODE.search(preamble), _WALL_TIME.search(preamble)
        return int(code[1]) if code else None, float(wall[1]) if wall else None
    if wrapped := wrapped_output(result_text):
        seconds = wrapped[1].get("duration_seconds")
        return wrapped[1]["exit_code"], seconds if isinstance(seconds, int | float) and 0 <= seconds < 1e9 else None
    return None, None


def _result(call_id: str, content: Any, outcome: _CallOutcome, fields: Json) -> ToolResult:
    # Without a measured time there is no start, so reports estimate one from the lines and say so.
    started_at = None if outcome.duration is None or not outcome.finished_at else outcome.finished_at - outcome.duration
    audit = Audit(
        step_id=fields["uuid"],
        started_at=started_at,
        finished_at=outcome.finished_at,
        exit_status=outcome.status,
        error=f"exit code {outcome.exit_code}" if outcome.status == "error" and outcome.exit_code else None,
    )
    return ToolResult(tool_call_id=call_id, content=content, is_error=outcome.status != "ok", audit=audit, **fields)
