"""The formats of the first release keep the rules of importers."""

import shutil

import pytest
from claude_code_files import chat
from helpers import SAMPLES, assistant, needs_samples, user
from recursive_files import entry, write_session

from eventsink import EventStore, Usage, export_session, import_sessions
from eventsink.events.codec import to_draft
from eventsink.formats import format_named
from eventsink.testing import check_importer


def test_claude_code():
    (transcript := chat(turns=3)).write()

    check_importer(format_named("claude-code"), "claude", {transcript.session: {"requests": 3, "output_tokens": 30}})


@pytest.mark.parametrize("name", ["recursive", "swink", "clawft"])
def test_formats_that_are_exported_too(store, tmp_path, name):
    turns = (entry(number, ("user", "assistant")[number % 2], f"text {number}") for number in range(6))
    import_sessions(store, write_session(tmp_path / "source", *turns))
    export_session(store, "run-1", name, tmp_path / "out")

    check_importer(format_named(name), tmp_path / "out", {"run-1": {"requests": 0}})


def test_another_root(store, tmp_path):
    with store.internals.writers.borrow("s") as engine:
        for number, event in enumerate((user(), assistant(), Usage(model="gpt-4o", output_tokens=5))):
            engine.write([to_draft(event)], sync=True)
            if not number:
                shutil.copytree(store.root / "sessions", tmp_path / "earlier/sessions")
    store.close()

    totals = {"s": {"output_tokens": 5}}
    check_importer(format_named("eventsink"), store.root, totals, earlier=tmp_path / "earlier")


@needs_samples
@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("codex", "codex"),
        ("codex", "published/codex"),
        ("claude-code", "claude-code"),
        ("claude-code", "published/claude-code"),
        ("recursive", "recursive/home"),
        ("swink", "swink"),
        ("clawft", "clawft"),
        ("nanobot", "nanobot"),
    ],
)
def test_the_samples(tmp_path, name, folder):
    sources = shutil.copytree(SAMPLES / folder, tmp_path / "sources")
    for bad in import_sessions(EventStore(tmp_path / "trial"), sources, format=name).bad_lines:
        damaged = sources / bad.file  # some samples are, on purpose
        shutil.rmtree(damaged.parent, ignore_errors=True) if name == "recursive" else damaged.unlink(missing_ok=True)
    sessions = import_sessions(EventStore(tmp_path / "whole"), sources, format=name).imported

    earlier = None
    if name == "swink":  # it writes an interrupt's file after the transcript
        earlier = shutil.copytree(sources, tmp_path / "earlier", ignore=shutil.ignore_patterns("*.interrupt.json"))

    check_importer(format_named(name), sources, {each: {} for each in sessions}, earlier=earlier)
