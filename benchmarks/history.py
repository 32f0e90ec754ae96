"""Writes a synthetic Claude Code history, about 450 KB a session. Usage: history.py FOLDER SESSIONS"""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

from common import make_messages

PROSE = " ".join(message["content"] for message in make_messages(200))
RANDOM = random.Random(1)


def words(usual: int) -> str:
    start = RANDOM.randrange(len(PROSE) // 2)
    return PROSE[start : start + 1 + int(RANDOM.expovariate(1 / usual))]


def new_id() -> str:
    return str(UUID(bytes=RANDOM.randbytes(16), version=4))


def entries(steps: int) -> Iterator[dict[str, Any]]:
    """As Claude Code writes them: a line for each block of a response, each with the whole usage."""
    for step in range(steps):
        if step % 6 == 0:
            yield {"type": "user", "message": {"role": "user", "content": words(300)}}
        usage = {"input_tokens": RANDOM.randrange(500), "output_tokens": RANDOM.randrange(1, 1000)}
        usage |= {"cache_read_input_tokens": 10_000 + step * 800, "cache_creation_input_tokens": 800}
        key = RANDOM.randbytes(8).hex()
        response = {"id": f"msg_{key}", "role": "assistant", "model": "claude-sonnet-4-6", "stop_reason": "tool_use"}
        call = {"type": "tool_use", "id": f"toolu_{key}", "name": "Bash", "input": {"command": words(150)}}
        for block in {"type": "text", "text": words(400)}, call:
            message = response | {"content": [block], "usage": usage}
            yield {"type": "assistant", "requestId": f"req_{key}", "message": message}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": words(3500)}
        yield {"type": "user", "message": {"role": "user", "content": [result]}}


def transcript_lines(session_id: str, workspace: str, moment: datetime, steps: int) -> Iterator[str]:
    parent = None
    for entry in entries(steps):
        moment += timedelta(seconds=3)
        entry |= {"uuid": new_id(), "parentUuid": parent, "timestamp": f"{moment:%Y-%m-%dT%H:%M:%S}.000Z"}
        entry |= {"sessionId": session_id, "cwd": workspace, "isSidechain": False, "version": "2.1.0"}
        yield json.dumps(entry, separators=(",", ":"))
        parent = entry["uuid"]


def write_history(folder: Path, sessions: int) -> None:
    for number in range(sessions):
        session_id, workspace = new_id(), f"/srv/app{number % 20}"
        moment = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=number)
        path = folder / "projects" / workspace.replace("/", "-") / f"{session_id}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = transcript_lines(session_id, workspace, moment, steps=1 + int(RANDOM.expovariate(1 / 75)))
        path.write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    write_history(Path(sys.argv[1]), int(sys.argv[2]))
