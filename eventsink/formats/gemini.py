"""This module reads Gemini CLI's sessions: a log of changes to a list of messages, or one older JSON document.

A message is written again whenever it gains tokens, calls or results, so its text, each call and each result is an
event of its own. A document is read as the log that Gemini CLI would turn it into: a header, and then its messages.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eventsink.events import ContextSet
from eventsink.events.codec import Draft
from eventsink.events.usage_reading import read_usage
from eventsink.events.values import Json
from eventsink.formats.common.gemini import outcome_of
from eventsink.formats.common.gemini_parts import Parts, call_id, tool_call
from eventsink.formats.common.gemini_restoring import OWNER_FILE, output_folder, restore
from eventsink.formats.common.importer import Importer, Source
from eventsink.formats.common.output_files import OutputFiles, output_files
from eventsink.formats.common.reading import Candidate, SourceLine, SourceReader, derived_uuid, whole_document
from eventsink.formats.common.translator import Translator

NAME = "gemini"

_ID = r"[\w.-]+"
_DOCUMENT = re.compile(rf'\A\W*"sessionId":\s*"({_ID})",\s*"projectHash"'.encode())
_BY_QWEN = re.compile(rb'"type":\s*"qwen"')  # early Qwen Code wrote the same document
_SUMMARY = re.compile(r"\A\s*<(state_snapshot|scratchpad)>|</state_snapshot>\s*\Z")
_INJECTED = ("<session_context>", "<hook_context>", "This is the Gemini CLI. We are setting up", "System: ")
_ENDED = ("success", "error", "cancelled")
_COUNTS = {
    "input": "promptTokenCount",
    "cached": "cachedContentTokenCount",
    "output": "candidatesTokenCount",
    "thoughts": "thoughtsTokenCount",
    "tool": "toolUsePromptTokenCount",
}


def recognise(file: Candidate) -> Source | None:
    if file.path.suffix.lower() == ".json":
        return _source(file.path, found) if (found := _id_in_document(file)) else None
    match file.first_lines:
        case [{"sessionId": str(session_id), "projectHash": str()}, *_]:
            return _source(file.path, session_id)
    return None


def _id_in_document(file: Candidate) -> str | None:
    """Return the id in an older version's document. It is read whole only if it was saved again in another form."""
    if _BY_QWEN.search(file.first_bytes):
        return None
    if found := _DOCUMENT.match(file.first_bytes):
        return found[1].decode()
    match file.path.name.startswith("session-") and whole_document(file):
        case {"sessionId": str(session_id), "projectHash": _, "messages": list(messages)}:
            is_qwen = any(isinstance(each, dict) and each.get("type") == "qwen" for each in messages)
            return session_id if re.fullmatch(_ID, session_id, re.ASCII) and not is_qwen else None
    return None


def _source(path: Path, session_id: str) -> Source:
    return Source(NAME, session_id, (path, *output_files(_outputs_of(path, session_id))))


def _outputs_of(path: Path, session_id: str) -> Path:
    chats = path.parent.parent if path.parent.parent.name == "chats" else path.parent  # a subagent's file lies deeper
    return chats.parent / output_folder(session_id)


def _read(source: Source, reader: SourceReader) -> Iterator[Draft]:
    """Yield a session's events, and each file of large output after the result that names it."""
    path, *others = source.files
    outputs, began = OutputFiles(NAME, _outputs_of(path, source.session_id), others, reader), ""
    for draft in GeminiTranslator.read(source, reader):
        yield draft
        began = began or draft.fields["ts"]
        if outputs.unread and draft.fields["type"] == "tool_result":
            yield from outputs.of_result(draft.fields)
    if began:
        yield from outputs.remaining(began)


@dataclass
class _Turn:
    """A turn is one of Gemini CLI's messages. It has the uuid of each event that it became, by what the event holds."""

    id: str
    signature: tuple[Any, ...] = ()
    events: dict[str, str] = field(default_factory=dict)

    def next_uuid(self) -> str:
        return derived_uuid(NAME, self.id, sum(not name.startswith("result ") for name in self.events))


class GeminiTranslator(Translator):
    """This translator replays the log, and follows which messages are in the context."""

    reads_on = True

    def begin(self) -> None:
        self.turns: dict[str, _Turn] = {}
        self.context: list[str] = []
        self.callers: dict[str, _Turn] = {}
        self.rewritten: list[Json] = []  # a summary and the copies after it, until the originals are removed
        self.is_subagent = False
        self.status: str | None = None

    def entries(self) -> Iterator[SourceLine]:
        path = self.source.files[0]
        if path.suffix.lower() != ".json":
            yield from self.reader.lines(path)
        elif document := self.reader.document(path):
            header = dict(document.value)
            messages = header.pop("messages") if isinstance(header.get("messages"), list) else []
            for value in (header, *messages):
                yield document._replace(value=value if isinstance(value, dict) else {"message": value})

    def translate(self, entry: Json) -> None:
        match entry:
            case {"$rewindTo": target}:
                self._set_context(self.context[: self.context.index(target) if target in self.context else 0])
            case {"$patch": patch}:
                self._patch(patch)
            case {"$set": {"messages": list(messages)} as details}:
                self._set_context([message["id"] for message in messages], messages)
                self._title(details)
            case {"$set": details}:
                self._title(details)
            case {"projectHash": _}:
                self._header(entry)
            case {"id": str(id_), "type": kind}:
                if entry.get("model") or entry.get("tokens"):  # the model answers again, so no removal will follow
                    self._patch({}, are_copies=False)
                is_summary = kind == "user" and id_ not in self.turns and _is_summary(entry)
                if self.rewritten or is_summary:
                    self.rewritten.append(entry)
                else:
                    self._message(entry)

    def end(self) -> None:
        if self.status:
            self.out.finish(self.status)
        else:
            self.out.finish_if_idle()

    def _header(self, header: Json) -> None:
        path = self.source.files[0]
        self.is_subagent = header.get("kind") == "subagent"
        is_nested = self.is_subagent and path.parent.parent.name == "chats"
        root = (path.parent if is_nested else path).parent.parent / OWNER_FILE
        workspace = next(iter(header.get("directories") or ()), None)
        if stamp := self.reader.fs.stamp(root):
            with closing(self.reader.fs.open(root, "read")) as file:
                workspace = file.read(0, stamp[0]).decode("utf-8-sig", "replace").strip()
        self.out.entry(time=header.get("startTime"))
        self.out.session(workspace=workspace or None, parent_session_id=path.parent.name if is_nested else None)
        self._title(header)

    def _title(self, details: Json) -> None:
        if (title := details.get("summary")) and not self.is_subagent:  # a subagent's summary is its result
            self.out.session(name=title)
            self.out.unrecorded(f"{self.source.session_id} {title}", "the title")

    def _patch(self, patch: Json, *, are_copies: bool = True) -> None:
        """Apply removals and a new order. Updates only restate or shorten a message, which the history keeps whole."""
        added, self.rewritten = self.rewritten, []
        removed, order = set(patch.get("removeIds") or ()), patch.get("orderIds") or ()
        if not are_copies:
            for message in added:
                self._message(message)
        elif added or removed or order:
            ids = [id_ for id_ in dict.fromkeys(self.context + [each["id"] for each in added]) if id_ not in removed]
            listed = dict.fromkeys(id_ for id_ in order if id_ not in removed)
            placed = iter(sorted(listed.keys() & ids, key={id_: at for at, id_ in enumerate(listed)}.__getitem__))
            self._set_context([next(placed) if id_ in listed else id_ for id_ in ids], added)

    def _set_context(self, ids: list[str], messages: Iterable[Json] = ()) -> None:
        """Make `ids` the context. Of `messages`, one that repeats a dropped message under a new id stands for it."""
        new, staying = [message for message in messages if message["id"] not in self.turns], set(ids)
        dropped: dict[tuple[Any, ...], list[_Turn]] = {}
        for turn in (self.turns[id_] for id_ in self.context if id_ not in staying):
            dropped.setdefault(turn.signature, []).append(turn)
        copies: dict[str, _Turn] = {}
        for message in reversed(new):
            if originals := dropped.get((message["type"], *_parts(message).signature)):
                copies[message["id"]] = originals.pop()
        summary = next((each["id"] for each in new if each["id"] not in copies and _is_summary(each)), None)
        for message in new:
            if message["id"] not in copies:
                self._message(message, is_injected=bool(summary))
        before = self._uuids()
        self.turns |= copies
        self.context = [id_ for id_ in ids if id_ in self.turns]
        uuids = self._uuids()
        if summary:
            summary_uuid = self.turns[summary].events["said"]
            self.out.compaction(None, uuids, summary_uuid=summary_uuid)
            self.out.unrecorded(summary, "a compaction")
            self.out.unrecorded(f"{summary} check", "a compaction")  # a second request checks the summary
        if uuids != before:
            remove = sorted(set(before) - set(uuids))
            is_cut = uuids == before[: len(uuids)] and not summary
            self.out.add(ContextSet, **{"remove": remove} if is_cut else {"ranges": uuids})

    def _uuids(self) -> list[str]:
        return list(dict.fromkeys(uuid for id_ in self.context for uuid in self.turns[id_].events.values()))

    def _message(self, message: Json, *, is_injected: bool = False) -> None:
        id_, kind, parts = message["id"], message["type"], _parts(message)
        self.out.entry(time=message.get("timestamp"))
        if id_ not in self.turns:
            self.turns[id_] = _Turn(id_)
            self.context.append(id_)
        turn = self.turns[id_]
        turn.signature = kind, *parts.signature
        if kind == "gemini":
            self._reply(turn, message, parts)
        elif kind == "user":
            for response in parts.responses:
                self._result(call_id(response), response)
            if parts.blocks and not turn.events:
                self._prompt(turn, message, parts, is_injected or bool(parts.responses))
        elif kind == "error":
            self.status = "failed"
        elif parts.text.startswith("Request cancelled"):
            self.status = "interrupted"

    def _prompt(self, turn: _Turn, message: Json, parts: Parts, is_injected: bool) -> None:
        is_injected = is_injected or parts.text.lstrip().startswith(_INJECTED)
        typed = Parts.of(message.get("displayContent")).blocks or parts.blocks
        turn.events["said"] = self.out.user(typed, uuid=turn.next_uuid(), synthetic=is_injected)
        if attached := [block for block in parts.blocks if block not in typed]:
            turn.events["attached"] = self.out.user(attached, uuid=turn.next_uuid(), synthetic=True)
        if not is_injected and not parts.text.startswith("/"):
            self.status = None

    def _reply(self, turn: _Turn, message: Json, parts: Parts) -> None:
        model, tokens = message.get("model"), message.get("tokens")
        has_thoughts = any(block["type"] == "thinking" for block in parts.blocks)
        thoughts = [] if has_thoughts else [_thinking(each) for each in message.get("thoughts") or ()]
        fields = {"model": model, "synthetic": not (model or tokens)}
        if (blocks := thoughts + parts.blocks) and not turn.events:
            turn.events["said"] = self.out.assistant(blocks, uuid=turn.next_uuid(), **fields)
            self.status = self.status if fields["synthetic"] else "completed"
        for call in parts.calls:
            if (name := f"call {call_id(call)}") not in turn.events:
                turn.events[name] = self.out.assistant([tool_call(call)], uuid=turn.next_uuid(), **fields)
                self.callers[call_id(call)], self.status = turn, None
        if tokens:
            counts = {name: tokens.get(short) or 0 for short, name in _COUNTS.items()}
            (usage,) = read_usage("gemini", counts, model=model, message_uuid=derived_uuid(NAME, turn.id, 0))
            usage = usage.replace(native=None, native_format=None)  # in this format, a `native` is always a line
            self.out.usage(f"{turn.id} {message.get('timestamp')}", usage)
        for call in message.get("toolCalls") or ():
            if call.get("status") in _ENDED:
                self._ended(call)

    def _ended(self, call: Json) -> None:
        result = Parts.of(call.get("result"))
        own = [each for each in result.responses if each.get("id") in (None, call.get("id"))]
        self.out.entry(time=call.get("timestamp"))
        response = own[0] if own else {"response": result.text or call.get("resultDisplay") or ""}
        self._result(call_id(call), response, has_failed=call["status"] != "success")
        if call["status"] == "cancelled":
            self.status = "interrupted"
        elif (call["name"], call["status"]) == ("complete_task", "success"):
            self.status = "completed"

    def _result(self, id_: str, response: Json, *, has_failed: bool = False) -> None:
        turn = self.callers.get(id_) or self.turns[self.context[-1]]
        if (name := f"result {id_}") not in turn.events:
            content, is_error = outcome_of(response.get("response"))
            self.out.entry(turn.id)
            turn.events[name] = self.out.tool_result(id_, content, is_error=is_error or has_failed)


def _parts(message: Json) -> Parts:
    parts = Parts.of(message.get("content"))
    return parts._replace(calls=message.get("toolCalls") or parts.calls)


def _is_summary(message: Json) -> bool:
    return message["type"] == "user" and bool(_SUMMARY.search(_parts(message).text))


def _thinking(thought: Json) -> Json:
    subject = f"**{thought['subject']}** " if thought.get("subject") else ""
    return {"type": "thinking", "thinking": subject + thought.get("description", "")}


def _usual_places() -> list[Path]:
    return [Path(os.environ.get("GEMINI_CLI_HOME") or Path.home(), ".gemini", "tmp")]


IMPORTER = Importer(NAME, recognise, _read, usual_places=_usual_places, restore=restore)
