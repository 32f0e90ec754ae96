"""This module translates the messages of OpenCode and Kilo, and their parts.

These programs update rows in place while a reply streams, and a stored event never changes. So each part of a reply is
a message of its own, which is read once it and all the parts before it have settled.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from eventsink.events import Block, Extension, Image, Text, Thinking, ToolCall, Usage
from eventsink.events.usage_reading import NOT_RECORDED, usage_from
from eventsink.events.values import Json
from eventsink.formats.common.reading import derived_uuid
from eventsink.formats.common.translator import Translator

_READ_ONLY = frozenset({"read", "grep", "glob", "list", "websearch", "codesearch", "todoread", "lsp"})
_PLACEHOLDER_TITLE = re.compile(r"(New|Child) session - \d{4}-\S+Z( \(fork #\d+\))?")
_SHELL_NOTICE = "The following tool was executed by the user"


def settled_entries(
    messages: Sequence[Json], parts: Mapping[str, list[Json]], is_idle: bool
) -> Iterator[tuple[Json, Json]]:
    """Yield the entries that will not change, each after its message. A later read only adds to their end."""
    last_reply = max((number for number, each in enumerate(messages) if each["role"] == "assistant"), default=-1)
    for number, message in enumerate(messages):
        own = parts.get(message["id"], [])
        is_over = is_idle or number < last_reply or "completed" in message.get("time", {})
        entries = _reply_entries(message, own, is_over) if message["role"] == "assistant" else _prompt(message, own)
        if is_over or (message["role"] == "assistant" and not message.get("summary")):
            yield from ((message, entry) for entry in entries)
        if not is_over:
            return


def _prompt(message: Json, parts: list[Json]) -> Iterator[Json]:
    added = [each for each in parts if each["type"] == "text" and (each.get("synthetic") or each.get("ignored"))]
    typed = [each for each in parts if each not in added]
    yield {"prompt": message, "parts": typed}
    yield from ({"added": each} for each in added)


def _reply_entries(message: Json, parts: list[Json], is_over: bool) -> Iterator[Json]:
    fixed = {name: message.get(name) for name in ("id", "agent", "providerID", "modelID", "summary")}
    yield {"reply": fixed | {"created": message.get("time", {}).get("created")}}
    for part in parts:
        state = part.get("state", {})
        is_streaming = part["type"] in ("text", "reasoning") and "end" not in part.get("time", {})
        if not is_over and (is_streaming or state.get("status") == "pending"):
            return
        yield {"part": part | {"state": {"input": state.get("input")}} if state else part}
    if is_over:
        yield from ({"result": each} for each in parts if each["type"] == "tool")
        yield {"ended": message}


class OpenCodeTranslator(Translator):
    """This translator reads a session's row, and then its `settled_entries`."""

    is_idle = False

    def begin(self) -> None:
        self._session: Json = {}
        self._reply: Json = {}
        self._said: list[str] = []  # the uuids of the messages and results, apart from summaries
        self._starts: dict[str, int] = {}  # where each message row begins among them
        self._kept: list[str] = []  # those that the coming compaction leaves in the context
        self._summary: list[str] = []
        self._request: str | None = None  # the key of the response that awaits its counts
        self._is_asking = False  # a shell command or a subtask has a reply's row, but makes no request
        self._is_counted = self._is_shell = self._is_inherited = False
        self._status: str | None = None

    def translate(self, entry: Json) -> None:
        match entry:
            case {"session": session}:
                self._header(session, entry["began"])
            case {"prompt": message}:
                self._start(message, message["time"]["created"])
                self._typed(entry["parts"])
            case {"added": part}:
                self._enter(part["id"])
                self._is_shell = part["text"] == _SHELL_NOTICE
                if not self._is_shell:
                    self._said.append(self.out.user(part["text"], synthetic=True))
            case {"reply": reply}:
                self._reply, self._summary, self._is_counted = reply, [], False
                self._start(reply, reply["created"])
            case {"part": part}:
                self._enter(part["id"], part.get("time", {}).get("end"))
                self._part(part)
            case {"result": part} if part["state"]["status"] in ("completed", "error"):
                self._result(part, part["state"])
            case {"ended": message}:
                self._enter(f"{message['id']} end", message["time"].get("completed"))
                self._end_reply(message)

    def end(self) -> None:
        self._close_request()
        if self._status or self.is_idle:
            self.out.finish(self._status or "interrupted")

    def _enter(self, key: str, time: int | None = None) -> None:
        agent = self._session.get("parent_id") and self._reply.get("agent")
        self.out.entry(key, time, agent=agent, inherited=self._is_inherited)

    def _header(self, session: Json, began: int) -> None:
        self._session = session
        title = None if _PLACEHOLDER_TITLE.fullmatch(session["title"]) else session["title"]
        self.out.entry(session["id"], session["time_created"])
        self.out.session(workspace=session["directory"], parent_session_id=session["parent_id"])
        self.out.session(name=title or None)
        if title and not session["parent_id"] and began >= session["time_created"]:
            self.out.unrecorded(f"{session['id']} title", "the title")

    def _start(self, message: Json, created: int) -> None:
        self._is_inherited = created < self._session["time_created"]  # a fork's copies keep only their times
        self._starts[message["id"]], self._status = len(self._said), None
        self._enter(message["id"], created)

    def _typed(self, parts: list[Json]) -> None:
        self._is_shell = False
        for part in parts:
            if part["type"] == "compaction":
                self._kept = self._said[self._starts.get(part.get("tail_start_id", ""), len(self._said)) :]
        if blocks := [_block(each) for each in parts if each["type"] not in ("compaction", "agent")]:
            self._said.append(self.out.user(blocks))

    def _part(self, part: Json) -> None:
        match part["type"]:
            case "step-start":
                self._close_request()  # the one before it failed, and this is a retry
                self._is_asking = True
            case "step-finish":
                self._close_request(part)
            case "tool" if self._is_shell:
                self._said.append(self.out.user("!" + part["state"]["input"]["command"]))
            case "text" | "reasoning" | "tool" | "file":
                # A fork's copy has new ids, and parallel subagents can begin in the same millisecond.
                first = [part.get(name) for name in ("text", "time", "callID")]
                self._request = self._request or derived_uuid(self._reply["created"], first)
                if not self._reply["summary"]:
                    self._said.append(self.out.assistant([_block(part)], model=self._reply["modelID"]))
                elif part["type"] == "text":
                    self._summary.append(part["text"])

    def _result(self, part: Json, state: Json) -> None:
        out, time, details = self.out, state.get("time") or {}, state.get("metadata") or {}
        self._enter(f"{part['id']} result", time.get("end"))
        text = state.get("output") or "\n".join(filter(None, (details.get("output"), state.get("error"))))
        if self._is_shell:
            self._said.append(out.user(text, synthetic=True))
            return
        content = [Text(text=text), *map(_block, state.get("attachments") or ())]
        failed = state["status"] == "error" or bool(details.get("exit"))
        rule = (details.get("approval") or {}).get("rule") or {}
        has_waited = part["tool"] == "question" or rule.get("action") == "ask"
        started = None if has_waited else time.get("start")
        self._said.append(out.tool_result(part["callID"], content, is_error=failed, started=started))

    def _end_reply(self, message: Json) -> None:
        error, finish = message.get("error"), message.get("finish")
        self._close_request(None if self._is_counted else message | {"cost": 0})  # Kilo adds subagents to this cost
        if error and error["name"] == "MessageAbortedError":
            self._status = "interrupted"
        elif error:
            self._status, text = "failed", (error.get("data") or {}).get("message") or error["name"]
            self._said.append(self.out.assistant(text, synthetic=True))
        elif finish not in (None, "tool-calls") or (self._is_shell and "completed" in message["time"]):
            self._status = "completed"
        if self._summary and finish and not error:
            # The boundary comes first to keep the `native`, so that no import moves the summary to its row's place.
            summary = derived_uuid("summary", message["id"])
            self.out.compaction(None, self._kept, summary_uuid=summary)
            self.out.user("\n".join(self._summary), uuid=summary, synthetic=True)

    def _close_request(self, holder: Json | None = None) -> None:
        """Count the open response with the tokens in `holder`, or else mark it. A later import may yet count it."""
        reply, key, was_asking = self._reply, self._request, self._is_asking
        self._request, self._is_asking = None, False
        model: Json = {"model": reply.get("modelID"), "provider": reply.get("providerID")}
        usage, is_side_call = _usage(holder or {}, model), not key or bool(reply["summary"])
        if usage.prompt_tokens or usage.output_tokens:
            self._is_counted = True
            key = key or derived_uuid(reply["created"], usage.prompt_tokens, usage.output_tokens)
            self.out.usage(key, usage, is_side_call=is_side_call)
        elif was_asking and (key or holder):
            usage = Usage(lower_bound=True, note=f"{self.source.format} {NOT_RECORDED} this response", **model)
            self.out.usage(key or derived_uuid(reply["created"]), usage, is_side_call=is_side_call)


def _usage(holder: Json, model: Json) -> Usage:
    tokens = holder.get("tokens") or {}
    read, written = ((tokens.get("cache") or {}).get(name) or 0 for name in ("read", "write"))
    fresh, output, reasoning = (tokens.get(name) or 0 for name in ("input", "output", "reasoning"))
    sent = fresh + read + written
    has_reasoning = tokens.get("total") == sent + output and reasoning <= output  # as in older versions
    return usage_from(
        sent=sent,
        read=read,
        written=written,
        output=output if has_reasoning else output + reasoning,
        reasoning=reasoning,
        fallback_usd=str(holder["cost"]) if holder.get("cost") else None,
        **model,
    )


def _block(part: Json) -> Block:
    match part:
        case {"type": "text"}:
            return Text(text=part["text"])
        case {"type": "subtask"}:
            return Text(text=part["prompt"])
        case {"type": "reasoning"}:
            signature = ((part.get("metadata") or {}).get("anthropic") or {}).get("signature")
            return Thinking(thinking=part["text"], signature=signature)
        case {"type": "tool", "tool": name}:
            call = ToolCall(id=part["callID"], name=name, arguments=part["state"]["input"])
            return call.model_copy(update={"side_effect": "read_only"}) if name in _READ_ONLY else call
        case {"type": "file", "mime": str(mime), "url": str(url)} if mime.startswith("image/"):
            data = url.partition(";base64,")[2] if url.startswith("data:") else ""
            return Image(media_type=mime, data=data) if data else Image(media_type=mime, url=url)
    return Extension(name=part["type"], data=part)
