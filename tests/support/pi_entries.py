"""These functions make the entries that pi and OpenClaw write. An entry's number gives its id and its time."""

HEADER = {"type": "session", "version": 3, "id": "s", "timestamp": "2026-01-05T10:00:00Z", "cwd": "/srv/shop"}


def entry(number, parent, kind="message", **fields):
    place = {"id": f"e{number}", "parentId": parent and f"e{parent}", "timestamp": f"2026-01-05T10:00:{number:02}Z"}
    return {"type": kind} | place | fields


def asked(number, parent, text):
    return entry(number, parent, message={"role": "user", "content": text})


def said(number, parent, content, **fields):
    reply = {"role": "assistant", "provider": "anthropic", "model": "claude-sonnet-4-5", "stopReason": "stop"}
    return entry(number, parent, message=reply | {"content": content, "usage": {"input": 3, "output": 10}} | fields)
