"""Writes transcripts as Claude Code does."""

import json
from itertools import count
from pathlib import Path

SESSION, FORK, OTHER = (f"{n}{n}{n}{n}0000-0000-4000-8000-000000000000" for n in "123")
SONNET, HAIKU = "claude-sonnet-4-6", "claude-haiku-4-5"


def time(second):
    return f"2026-03-01T09:{second // 60:02}:{second % 60:02}.000Z"


def usage(output=10, input=100, **more):
    return {"input_tokens": input, "cache_read_input_tokens": 0, "output_tokens": output} | more


def text(words):
    return {"type": "text", "text": words}


def call(call_id, name="Bash"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {"command": "ls"}}


class Transcript:
    """Each line is a second after the last, and its child."""

    def __init__(self, session=SESSION, start=0, agent=None):
        self.session, self.agent, self.lines, self._seconds = session, agent, [], count(start)

    @property
    def tip(self):
        return next((line["uuid"] for line in reversed(self.lines) if "uuid" in line), None)

    def note(self, kind, **fields):
        self.lines.append({"type": kind, "sessionId": self.session} | fields)

    def add(self, kind, **fields):
        second = next(self._seconds)
        line = {"parentUuid": self.tip, "isSidechain": bool(self.agent), "cwd": "/srv/app", "timestamp": time(second)}
        line |= {"uuid": f"{self.agent or self.session[:4]}-{second}"} | ({"agentId": self.agent} if self.agent else {})
        self.note(kind, **line | fields)
        return self.tip

    def user(self, content, **fields):
        return self.add("user", message={"role": "user", "content": content}, **fields)

    def reply(self, id, block, counts=None, stop="end_turn", model=SONNET, **fields):
        content = [text(block) if isinstance(block, str) else block]
        message = {"id": id, "model": model, "content": content, "stop_reason": stop, "usage": counts or usage()}
        return self.add("assistant", message=message, **{"requestId": f"req-{id}"} | fields)

    def result(self, call_id, content="done", is_error=False, **fields):
        return self.user(
            [{"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}], **fields
        )

    def copy(self, other, **changes):
        self.lines += [line | changes for line in other.lines if "uuid" in line]

    @property
    def data(self):
        return "".join(json.dumps(line) + "\n" for line in self.lines).encode()

    def write(self, name=None, data=None):
        usual = f"{self.session}/subagents/agent-{self.agent}.jsonl" if self.agent else f"{self.session}.jsonl"
        path = Path("claude", "projects", "-srv-app", name or usual)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.data if data is None else data)
        return path


def chat(session=SESSION, start=0, turns=1):
    transcript = Transcript(session, start)
    for turn in range(turns):
        transcript.user(f"question {turn}")
        transcript.reply(f"msg-{session[:4]}-{turn}", f"answer {turn}")
    return transcript
