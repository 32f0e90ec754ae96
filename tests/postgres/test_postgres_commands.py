"""These tests run the commands on PostgreSQL. Most run in this process, to be quick."""

import gc
import json
import logging
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from claude_code_files import chat
from helpers import SAMPLES, eventually, jsonl, needs_samples, user
from nats_server import NatsServer
from postgres_server import PASSWORD, free_port
from typer.testing import CliRunner

import eventsink as es
from eventsink.cli import COMMANDS, app
from eventsink.compat.chat import SessionManager
from eventsink.compat.transcripts import JsonlSessionStore
from eventsink.postgres.database import Database

pytestmark = pytest.mark.on_postgres

EVENTS = [
    {"type": "session_started", "tags": {"user": "ann"}, "model": "m"},
    {"type": "message", "role": "user", "content": "pears\0 and plums"},
    {"type": "message", "role": "assistant", "content": [{"type": "tool_call", "id": "c", "name": "pick"}]},
    {"type": "usage", "model": "m", "input_tokens": 1_000_000},
    {"type": "tool_result", "tool_call_id": "c", "content": "picked"},
    {"type": "message", "role": "user", "content": "thanks"},
]
LINES = jsonl(*(each | {"uuid": f"u{n}", "ts": f"2026-01-01T00:00:0{n}Z"} for n, each in enumerate(EVENTS)))


@pytest.fixture
def run(monkeypatch):
    """This function runs a command line, and returns its status and all that it printed. No password may be in that."""
    for name in "freeze", "set_threshold":
        monkeypatch.setattr(gc, name, lambda *_: None)
    monkeypatch.setattr(logging.getLogger("eventsink"), "handlers", [])

    def run(root, line):
        done = CliRunner().invoke(app, [*(["--root", str(root)] if root else []), *shlex.split(line)], input=LINES)
        error = None if isinstance(done.exception, SystemExit) else done.exception
        if error and not isinstance(error, es.EventSinkError):
            raise error
        output = done.output + (f"{error}\n" if error else "")
        assert PASSWORD not in output
        return 2 if isinstance(error, es.InvalidArgumentError) else done.exit_code, output

    return run


def assert_same_on_both(run, root, tmp_path, monkeypatch, lines):
    """Run each line on a folder and on PostgreSQL, and compare what they print, apart from places and the clock."""
    for line in lines:
        outputs = []
        for name, each in ("files", tmp_path / "root"), ("database", root):
            (tmp_path / name).mkdir(exist_ok=True)
            monkeypatch.chdir(tmp_path / name)
            monkeypatch.setenv("HOME", str(tmp_path / name))
            status, output = run(each, line.removeprefix("!"))
            assert bool(status) == line.startswith("!"), (line, output)
            output = output.replace(str(es.EventStore(each).internals.backend.location), "ROOT")
            outputs.append(re.sub(rf"{tmp_path / name}|\b[0-9a-f]{{64}}\b|sealed_at.*", "", output))
        assert outputs[0] == outputs[1], line
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_commands_print_what_they_print_for_a_folder(run, root, tmp_path, monkeypatch):
    (prices := tmp_path / "prices.toml").write_text("[models.m]\ninput = 2\n")
    transcript = chat("imported", turns=2).write().absolute()
    formats = ("html", "markdown", "recursive", "swink", "clawft", "parquet")
    reading = ["ls", "ls --json", "show s", "show s --context", "show s --json", "tail", "replay s --json"]
    reports = ["cost --by model,day,tag:user", "cost s --explain", "cost --html cost.html", "tools", "tools --calls"]
    monkeypatch.setenv("EVENTSINK_PRICES", str(prices))
    lines = ["ls", "record s", f"import {transcript}", f"import {transcript}", *reading, *reports, "search pears"]
    lines += [f"export s --format {each} -o out-{each}" for each in formats]
    lines += ["restore imported", "verify", "seal", "repair", "rebuild", "uncounted", "backup copy"]
    assert_same_on_both(run, root, tmp_path, monkeypatch, lines)

    prices.write_text("[models.m]\ninput = 3\n")
    lines = ["reprice --dry-run", "reprice", "cost", "fork s --turn 1 --id f", "rewind s --turn 1", "show s --context"]
    lines += ["rm --older-than 1d --dry-run", "!rm f", "rm f --yes", "!show f", "rm f --hide-id --yes"]
    lines += ["rm --tag user=ann --ever-tagged --keep-usage --drop-tag user --yes", "cost --by tag:user"]
    lines += ["rm imported --hide-id --yes --json", "search pears", "backup copy", "verify"]
    assert_same_on_both(run, root, tmp_path, monkeypatch, lines)
    assert es.EventStore(root).costs().total.cost_usd == 3


@needs_samples
def test_the_samples_cost_the_same_as_in_a_folder(run, root, tmp_path, monkeypatch):
    lines = [f"import {SAMPLES / 'claude-code'} {SAMPLES / 'codex'}", "cost --by session,model", "tools", "verify"]
    assert_same_on_both(run, root, tmp_path, monkeypatch, lines)


def test_the_demos_hint_works_with_the_password_in_the_environment(run, root, monkeypatch):
    hint = re.search(r"Next: eventsink (.+ verify)", run(root, "demo")[1])[1]
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert run(None, hint)[1].startswith("1 session, ")


def test_a_follower_and_a_watching_import_take_the_root_from_the_environment(root, monkeypatch):
    monkeypatch.setenv("EVENTSINK_ROOT", root)
    transcript = chat("watched")
    commands = ["import", "--watch", transcript.write()], ["tail", "-f", "-n", "99"]
    with Path("out").open("w") as out:
        children = [subprocess.Popen([sys.executable, "-m", "eventsink", *each], stdout=out) for each in commands]
    try:
        eventually(lambda: "Imported" in Path("out").read_text())
        transcript.user("quinces")
        transcript.write()
        eventually(lambda: "quinces" in Path("out").read_text())
    finally:
        for child in children:
            child.kill()
            child.wait()


@pytest.mark.parametrize("fault", ["refused", "password"])
def test_every_command_names_an_unusable_server_in_one_line(run, root, postgres, tmp_path, fault):
    closed = root.replace(f":{postgres.port}/", f":{free_port()}/")
    url = closed if fault == "refused" else root.replace(PASSWORD, f"{PASSWORD}-not")
    nats = NatsServer(tmp_path / "nats").start()
    needs = dict.fromkeys(("record", "show", "replay", "restore"), "s") | {
        "search": "pears",
        "backup": "copy",
        "diff": "a b",
    }
    needs |= {"rewind": "s --turn 1", "fork": "s", "export": "s -o s.html", "rm": "s -y", "import": chat().write()}
    needs |= {name: f"{'s' * (name == 'pull')} --server {nats.url}" for name in ("ship", "collect", "pull")}
    lines = [f"{name} {needs.get(name, '')}" for name in COMMANDS if name not in ("pack", "statusline")]
    try:
        for line in *lines, "tail -f", f"import --watch {needs['import']}", f"ship -f --server {nats.url}":
            status, output = run(url, line)
            assert (status, output.count("\n"), fault in output) == (2 if "diff" in line.split() else 1, 1, True), (
                line,
                output,
            )
    finally:
        nats.kill()
    assert not Path("copy").exists()


@pytest.mark.parametrize("line", ["verify", "seal", "rebuild", "backup copy", "reprice", "tail", "import logs"])
def test_a_server_that_goes_away_midway_is_not_held_against_the_sessions(run, root, store, monkeypatch, line):
    Path("logs").mkdir()
    for name in "abc":
        run(root, f"record {name}")
        Path("logs", f"{name}.jsonl").write_bytes(chat(name).data)
    store.close()
    original, is_away = Database.run, []

    def failing(database, statement, parameters=None):
        if is_away or "FROM {schema}.records" in statement:
            is_away.append(True)
            raise es.errors.StorageUnavailableError("The server is away.")
        return original(database, statement, parameters)

    monkeypatch.setattr(Database, "run", failing)
    assert run(root, line) == (1, "The server is away.\n")


def test_a_missing_extra_is_named_in_one_line(root):
    code = "import sys; sys.modules['psycopg'] = None; from eventsink.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--root", root, "ls"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "needs the postgres extra" in done.stderr) == (1, 1, True)


def test_what_needs_a_folder_is_refused_before_any_work(run, root, store, monkeypatch):
    for line in "pack", "pack nothing", f"import --pack {chat().write()}":
        assert run(root, line) == (
            2,
            f"Only a store that is a folder can be packed, and {repr(store)[12:-2]} is not one.\n",
        )
    assert not store.sessions()
    monkeypatch.setenv("EVENTSINK_ROOT", root)
    with es.SessionWriter.create(".", "g", "m", "p", session_id="s") as writer:
        writer.append(user())
    transcripts, chats = JsonlSessionStore(), SessionManager(root)
    refused = [lambda: store.root, lambda: store.session("s").session_dir, lambda: writer.session_dir, store.pack]
    refused += [lambda: transcripts.root, JsonlSessionStore.default_dir, lambda: chats.sessions_dir]
    refused += [lambda: es.SessionWriter.open_existing(root), lambda: es.backup(store, root)]
    for call in refused:
        with pytest.raises(es.InvalidArgumentError, match="folder") as caught:
            call()
        assert PASSWORD not in str(caught.value)
    shown = [store, transcripts, chats, writer, store.session("s"), vars(store.internals), store.internals.backend]
    assert PASSWORD not in repr(shown)


def test_a_url_that_is_misplaced_or_mistyped_shows_no_password_and_makes_no_folder(run, root, tmp_path):
    misplaced = ["{} ls", "ls {}", "ls --root {}", "ls --root={}", "backup {}", "record {}", "export s -o{}"]
    misplaced += ["verify --seal {}", "import --processes {}", "import --tz={}", "search a -n {}", "-r {} ls"]
    for line in misplaced:
        assert run(tmp_path / "root", line.format(root))[0] == 2, line
    mistyped = [root.replace("postgresql", each) for each in ("postgress", "jdbc:postgresql", "psql")]
    for url in *mistyped, root.replace("//", "/"), f"{root}&x", f"host=db password={PASSWORD}":
        assert run(url, "record s")[0] == 2, url
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert json.loads(run(root, f"search {root} --json")[1].splitlines()[-1]) == []
