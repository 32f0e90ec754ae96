"""An import finds every program by itself, and reports know when they are behind."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from claude_code_files import FORK, OTHER, SESSION, chat
from helpers import jsonl

from eventsink import InvalidArgumentError, NothingToImportError, import_sessions

CHAT = [{"_type": "metadata", "key": "cli:1", "created_at": "2026-03-01T09:00:00"}, {"role": "user", "content": "hi"}]


@pytest.fixture
def home():
    for age, session in enumerate((FORK, OTHER, SESSION), 1):
        os.utime(chat(session).write(), (time.time() - 100 * age,) * 2)
    shutil.move("claude", Path.home() / ".claude")
    (chats := Path.home() / ".nanobot" / "sessions").mkdir(parents=True)
    (chats / "cli_1.jsonl").write_bytes(jsonl(*CHAT))
    os.utime(chats / "cli_1.jsonl", (time.time() - 150,) * 2)
    return Path.home()


def test_with_no_path_every_program_is_found_and_the_newest_session_comes_first(store, home):
    report = import_sessions(store)

    assert report.imported == [FORK, "cli:1", OTHER, SESSION]
    assert {name: (each.sessions, each.imported) for name, each in report.by_format.items()} == {
        "claude-code": (3, 3),
        "nanobot": (1, 1),
    }


def test_the_command_says_what_it_found_of_each_format_that_is_asked_for(cli, home):
    cli("import", "--format", "claude-code")

    lines = cli("import", "--format", "nanobot", "--format", "claude-code", "--format", "codex").stdout.splitlines()

    assert [" ".join(line.split()) for line in lines[:2]] == [
        f"nanobot 1 session, 1 new or changed, in {home / '.nanobot'}",
        f"claude-code 3 sessions, 0 new or changed, in {home / '.claude' / 'projects'}",
    ]


def test_a_machine_without_any_program_and_a_misspelt_format_get_advice(store):
    with pytest.raises(NothingToImportError, match=r"None of these programs .* claude-code"):
        import_sessions(store)
    for misspelt, meant in {"claude": "claude-code", "Codex": "codex", "nanbot": "nanobot"}.items():
        with pytest.raises(InvalidArgumentError, match=f"Did you mean {meant}\\?"):
            import_sessions(store, format=misspelt)


def test_a_path_that_holds_nothing_is_named_beside_one_that_does(cli, home, tmp_path):
    (empty := tmp_path / "empty").mkdir()

    done = cli("import", home / ".claude", empty)

    assert (f"{empty}: nothing there" in done.stderr, "into 3 sessions" in done.stdout) == (True, True)


def test_a_report_says_when_an_imported_folder_has_changed(store, cli, home):
    def stale():
        done = cli("cost", "--json")
        notes = json.loads(done.stdout).get("stale_imports", [])
        assert done.stderr.count("Out of date") == len(notes)
        return [note["formats"] for note in notes]

    import_sessions(store)
    assert stale() == []
    next(home.rglob(f"{SESSION}.jsonl")).write_bytes(chat(turns=2).data)
    assert stale() == [["claude-code"]]
    cli("cost", "--html", page := home / "page.html")
    assert "Out of date" in page.read_text()
    import_sessions(store, home)
    assert stale() == []
