"""`serve --import` runs as a real process, on the files in a temporary home."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from claude_code_files import FORK, OTHER, SESSION, chat
from helpers import eventually, log_path

from eventsink import import_sessions


@pytest.fixture(autouse=True)
def claude_folder(isolated_home, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(Path("claude").resolve()))


@contextmanager
def serving(root, *options):
    command = [sys.executable, "-m", "eventsink", "--root", str(root), "serve", "--no-open", "--port", "0", "--import"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *options], **pipes, text=True, start_new_session=True) as process:
        try:
            address = httpx.URL(process.stdout.readline().strip())
            with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as client:
                client.get(address)
                yield process, lambda: client.get(address.copy_with(query=None)).text
        finally:
            process.kill()


def stop(process, how):
    """Return the rest of standard error, which ends only once the importing processes have ended too."""
    os.killpg(process.pid, how)
    return process.communicate(timeout=30)[1]


@pytest.mark.also_on_postgres
def test_a_folder_that_appears_later_is_imported_and_followed(root, store):
    with serving(root) as (process, page):
        eventually(lambda: "Found nothing to import" in page())
        assert str(Path("claude", "projects").resolve()) in page()
        transcript = chat()
        transcript.write(data=b"not json\n" + transcript.data)
        eventually(lambda: "question 0" in page())
        transcript.user("quinces")
        transcript.write(data=b"not json\n" + transcript.data)
        chat(OTHER).write()
        eventually(lambda: OTHER in page() and store.session(SESSION).meta.message_count == 3)
        said = stop(process, signal.SIGINT)

    assert (process.returncode, said.count(f"{SESSION}.jsonl"), "Traceback" in said) == (0, 1, False), said


def test_a_first_import_shows_progress_and_loses_nothing_to_a_kill(root, store):
    for number in range(30):
        chat(f"{number:04}{SESSION[4:]}", turns=40).write()
    with serving(root) as (process, page):
        eventually(lambda: "newest first: " in (shown := page()) and "question 0" in shown)
        assert "Traceback" not in stop(process, signal.SIGKILL)
    with serving(root) as (process, page):
        eventually(lambda: "your coding agents" not in page())
        assert "Traceback" not in stop(process, signal.SIGTERM)

    assert [(meta.message_count, meta.cost.requests) for meta in store.sessions()] == [(80, 40)] * 30
    assert all(result.ok for result in store.verify())


def test_withheld_text_stays_out_and_a_stopped_import_is_explained(root, store):
    import_sessions(store, chat().write(), usage_only=True)
    chat(turns=2).write()
    chat(FORK).write()
    with serving(root) as (process, page):
        assert any("Only usage is added to 1 session " in line for line in process.stderr)
        (importer,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(importer), signal.SIGKILL)
        eventually(lambda: "The import has stopped" in page())

    found = {meta.id: (meta.message_count, meta.cost.requests) for meta in store.sessions()}
    assert found == {SESSION: (0, 2), FORK: (2, 1)}


@pytest.mark.parametrize(("option", "messages"), [("--usage-only", 0), ("--redact", 3)])
def test_serve_can_leave_text_out(root, store, option, messages):
    (transcript := chat()).user(secret := "sk-ant-api03-" + "aB3x" * 23)
    transcript.write()
    with serving(root, option) as (process, _):
        assert any(line.startswith("Imported") for line in process.stderr)
    assert [(meta.message_count, meta.cost.requests) for meta in store.sessions()] == [(messages, 1)]
    assert secret not in log_path(store, SESSION).read_text()


def test_options_of_an_import_need_one(cli):
    assert "Pass --import" in cli("serve", "--redact", status=2).stderr
