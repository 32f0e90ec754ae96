"""Transcripts: a page of 5,000 messages beside claude-code-log's, and a session of 200,000 records.

Usage: pages.py [long]. With `long`, only the long session is measured, and the peer is not needed.

`claude-code-log` must be on the PATH: `pipx install claude-code-log`. With `chromium` there too, both pages are opened.
The peer does more work on file reads in Claude Code's own form, so plain tool results are timed too.
"""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

from common import heading, make_messages, race, row, scratch, seconds, show_time
from importing import Command

import eventsink as es

MESSAGES, LONG = 5000, 200_000
MAX_MEGABYTES = 200
SESSION = str(UUID(int=1, version=4))


def conversation(plain: bool) -> Iterator[tuple[str, Any, Any]]:
    """Turns of ten messages: a prompt, thinking, two replies in Markdown, and three calls with their results.

    Each is a role, content, and the `toolUseResult` that Claude Code writes beside a result.
    """
    for turn, message in enumerate(make_messages(MESSAGES // 10)):
        words, path = message["content"], f"/srv/app/module_{turn}.py"
        code = [f"def step_{n}(value):  # {words[n * 20 : n * 20 + 30]}\n    return value + {n}" for n in range(20)]
        source, old, new = "\n".join(code), "\n".join(code[:3]), "\n".join(code[1:5])
        numbered = [f"{n:6}→{line}" for n, line in enumerate(source.splitlines(), 1)]
        file = {"filePath": path, "content": source, "numLines": 40, "startLine": 1, "totalLines": 40}
        updated = f"The file {path} has been updated. Here's the result of running `cat -n` on a snippet of it:"
        yield "user", words[:200], None
        yield "assistant", [{"type": "thinking", "thinking": words[200:700], "signature": "c2ln"}], None
        yield "assistant", [{"type": "text", "text": f"I will read `{path}` first. {words[:150]}"}], None
        for name, arguments, output, details in (
            ("Read", {"file_path": path}, source if plain else "\n".join(numbered), {"type": "text", "file": file}),
            (
                "Edit",
                {"file_path": path, "old_string": old, "new_string": new},
                updated if plain else "\n".join([updated, *numbered[:12]]),
                {"filePath": path, "oldString": old, "newString": new, "originalFile": source},
            ),
            ("Bash", {"command": f"pytest tests/test_{turn}.py"}, words, {"stdout": words, "stderr": ""}),
        ):
            yield "assistant", [{"type": "tool_use", "id": f"{name}_{turn}", "name": name, "input": arguments}], None
            result = {"type": "tool_result", "tool_use_id": f"{name}_{turn}", "content": output}
            yield "user", [result], None if plain else details
        points = "\n".join(f"- **{words[at : at + 9].strip()}**: {words[at + 9 : at + 90]}" for at in (300, 400, 500))
        summary = f"## Done\n\n{words[:300]}\n\n{points}\n\n```py\n{code[0]}\n```"
        yield "assistant", [{"type": "text", "text": summary}], None


def write_transcript(path: Path, plain: bool) -> None:
    start, parent = datetime(2026, 3, 1, tzinfo=UTC), None
    with path.open("w") as file:
        for n, (role, content, details) in enumerate(conversation(plain)):
            message = {"role": role, "content": content}
            if role == "assistant":
                usage = {"input_tokens": 50, "cache_read_input_tokens": 9000 + n % 900 * 150, "output_tokens": 200}
                message |= {"id": f"msg_{n}", "type": "message", "model": "claude-sonnet-4-6", "usage": usage}
                message |= {"stop_reason": "end_turn"}
            line = {"type": role, "uuid": str(UUID(int=n + 2, version=4)), "parentUuid": parent, "message": message}
            line |= {"sessionId": SESSION, "timestamp": (start + timedelta(seconds=2 * n)).isoformat()}
            line |= {"isSidechain": False, "userType": "external", "cwd": "/srv/app", "version": "2.0.0"}
            print(json.dumps(line | ({"toolUseResult": details} if details else {})), file=file)
            parent = line["uuid"]


def time_opening(chromium: str, *pages: Path) -> list[float]:
    """Until the page has loaded and been drawn. The browser is offline, since the peer's page names a CDN."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        context = browser.new_context(offline=True)

        def open_page(path: Path) -> None:
            with context.new_page() as page:
                page.goto(path.as_uri(), timeout=0)
                page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

        return race(*(partial(open_page, page) for page in pages), rounds=3)


def compare(plain: bool) -> None:
    with scratch() as home:
        source, our_page, their_page = home / f"{SESSION}.jsonl", home / "ours.html", home / "theirs.html"
        write_transcript(source, plain)
        eventsink = partial(Command, sys.executable, "-m", "eventsink", "--root", home / "root", HOME=home)
        export = eventsink("export", SESSION, "--format", "html", "-o", our_page, "--force")
        peer = Command("claude-code-log", source, "-o", their_page, HOME=home)

        def convert() -> None:
            their_page.unlink(missing_ok=True)  # or it finds its page up to date
            peer()

        eventsink("import", source)()
        ours, theirs = race(export, convert, rounds=3)
        work = f"`export --format html`, {MESSAGES:,} messages{' with plain tool results' if plain else ''}"
        row(work, ours, "`claude-code-log`", theirs, 0.333)
        if plain:
            return
        if chromium := shutil.which("chromium"):
            ours, theirs = time_opening(chromium, our_page, their_page)
            row("Opening that page in Chromium", ours, "its page", theirs, 1)
        sizes = [page.stat().st_size / 1e6 for page in (our_page, their_page)]
        print(f"\nThe page is {sizes[0]:.1f} MB, and the peer's {sizes[1]:.1f} MB.")
        print(f"Peak memory: {export.peak:.0f} MB, and the peer's {peer.peak:.0f} MB.")


def write_session(root: Path, records: int, *, one_turn: bool = False) -> None:
    """Write turns of twelve records: a prompt, three calls with usage and result, and a reply with its usage."""
    texts = [message["content"] for message in make_messages(100)]
    with es.SessionPersistenceSink(es.EventStore(root), strict=True) as sink:
        for turn in range(records // 12):
            text = texts[turn % len(texts)]
            events: list[es.Event] = [es.Message(role="user", content=text[:200], synthetic=one_turn and turn > 0)]
            for step in range(4):
                call = es.ToolCall(id=f"call_{turn}_{step}", name="read_file", arguments={"path": f"src/{turn}.py"})
                reply = es.Message(role="assistant", content=[call] if step < 3 else text[:400])
                tokens = {"input_tokens": 50, "cache_read_tokens": 9000 + turn, "output_tokens": 200}
                events += [reply, es.Usage(model="claude-sonnet-4-6", message_uuid=reply.uuid, **tokens)]
                if step < 3:
                    events.append(es.ToolResult(tool_call_id=call.id, content=text))
            sink.bus.emit("s", *events)


def long_session() -> None:
    with scratch() as home:
        write_session(home / str(LONG), LONG)
        write_session(home / "one-turn", LONG, one_turn=True)
        print(f"\n| {LONG:,} records | Time | Peak memory | Target |\n|---|---|---|---|")
        for name, root in (("", home / str(LONG)), (", all in one turn", home / "one-turn")):
            for work in (["show"], ["export", "--format", "html"], ["export", "--format", "markdown"]):
                output = ["-o", home / "out", "--force"] if work[1:] else []
                command = Command(sys.executable, "-m", "eventsink", "--root", root, *work, "s", *output, HOME=home)
                took = show_time(seconds(command))
                peak, command.output = command.peak, b""
                verdict = f"≤ {MAX_MEGABYTES} MB" + ("" if peak <= MAX_MEGABYTES else " **missed**")
                print(f"| `{' '.join(work)}`{name} | {took} | {peak:.0f} MB | {verdict} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] != ["long"]:
        if not shutil.which("claude-code-log"):
            sys.exit(__doc__)
        heading()
        compare(plain=True)
        compare(plain=False)
    long_session()
