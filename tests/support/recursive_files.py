"""Sessions as Recursive writes them."""

import json

from helpers import jsonl

META = {
    "session_id": "run-1",
    "goal": "Sort the mail",
    "model": "m",
    "provider": "example",
    "created_at": "2026-03-01T08:00:00Z",
    "updated_at": "2026-03-01T08:05:00Z",
    "message_count": 0,
}


def entry(number, role, content, **more):
    time = f"2026-03-01T08:00:{number:02}Z"
    return {"uuid": f"u{number}", "id": f"msg_{number:03}", "role": role, "content": content, "timestamp": time} | more


def write_session(folder, *entries, **meta):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".meta.json").write_text(json.dumps(META | meta, indent=2))
    (folder / "transcript.jsonl").write_bytes(jsonl(*entries))
    return folder
