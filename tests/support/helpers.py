import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest
from blake3 import blake3

from eventsink import Message, ToolCall

TESTS = Path(__file__).resolve().parents[1]
PROJECT = TESTS.parent
SAMPLES = PROJECT.parent / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the public samples are not beside this checkout")


def jsonl(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects).encode()


def user(text="hi", **fields):
    return Message(role="user", content=text, **fields)


def assistant(text="hello", **fields):
    return Message(role="assistant", content=text, **fields)


def calling(*call_ids, name="search", **fields):
    return assistant([ToolCall(id=call_id, name=name, arguments={"q": call_id}) for call_id in call_ids], **fields)


def texts(events):
    return [event.text for event in events]


def files_of(store, session_id="s"):
    """The paths of a session's files."""
    return store.internals.backend.session(session_id).folder


def fs_of(store):
    return store.internals.backend.folder.fs


def log_path(store, session_id="s"):
    return files_of(store, session_id).log


def stored(store, session_id="s"):
    """The log's records, read without eventsink."""
    return [json.loads(line) for line in log_path(store, session_id).read_bytes().split(b"\n")[:-1]]


def meta_file(store, session_id="s"):
    return json.loads(files_of(store, session_id).meta.read_bytes())


def chained(records):
    """A log built from the format's description alone."""
    previous, lines = "", []
    for seq, record in enumerate(records, 1):
        fields = {"seq": seq} | {name: value for name, value in record.items() if name not in ("seq", "hash")}
        body = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()[:-1]
        previous = blake3(previous.encode() + body).hexdigest()
        lines.append(b'%b,"hash":"%b"}\n' % (body, previous.encode()))
    return b"".join(lines)


def rewrite(store, records, session_id="s"):
    """Replace a log with a valid chain of other records, leaving no derived file to contradict it."""
    folder = files_of(store, session_id)
    folder.log.write_bytes(chained(records))
    folder.meta.unlink(missing_ok=True)
    folder.checkpoint.unlink(missing_ok=True)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def program(name):
    """The path of a server or browser. Without it a test is skipped, but never in CI."""
    path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def promised_output(example):
    """Return what the comment at the end of an example says that it prints."""
    return re.sub(r"(?m)^# ?", "", example.read_text().split("# Prints:\n")[1])
