import contextlib
import io
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import pytest
import typer
from claude_code_files import Transcript
from helpers import calling, eventually, log_path, stored, texts, user

import eventsink as es
from eventsink.cli import COMMANDS
from eventsink.cli.common import busy

HI = '{"type":"message","role":"user","content":"hé"}'
USAGE = '{"type":"usage","model":"gpt-4o","input_tokens":900,"output_tokens":40,"ts":"2026-12-25T10:00:00Z"}'


def test_record_then_ls_show_cost_and_verify(cli, store):
    cli("record", "chat-1", "--tag", "customer=acme", stdin=f"{HI}\n[{HI},{USAGE}]\n")

    (meta,) = json.loads(cli("ls", "--json").stdout)
    assert (meta["id"], meta["message_count"], meta["tags"]) == ("chat-1", 2, {"customer": "acme"})
    assert cli("show", "ch", "--json").stdout.encode() == log_path(store, "chat-1").read_bytes()
    assert json.loads(cli("show", "last", "--last", 1, "--json").stdout)["type"] == "usage"
    assert json.loads(cli("cost", "--by", "day,model", "--json").stdout) == {
        "rows": [{"day": "2026-12-25", "model": "gpt-4o", **meta["cost"]}],
        "total": meta["cost"] | {"cost_usd": "0.00265"},
        "complete": True,
        "skipped_sessions": [],
        "uncounted": [],
        "cache": {"hit_rate": "0", "saved_usd": "0", "requests_without_rates": 0},
        "unpriced_models": {},
        "unpriced": [],
        "lower_bounds": [],
        "tz": "UTC",
        "unitemised": [],
        "unitemised_usd": "0",
        "inherited": es.CostTotals().to_json(),
    }
    assert "1 session, 4 records: ok" in cli("verify").stdout


def test_record_names_each_bad_line_and_keeps_the_good_ones(cli, store):
    bad = ["{SECRET", '{"type":"message","role":"SECRET"}', '{"type":"usage","prompt_tokens":1}', "7", "[" * 9000]
    bad += [HI[:-1] + ',"more":true}', f'[{HI},{{"type":"x"}}]', HI[:-1] + ',"self":1,"native_encoded":true}']
    done = cli("record", "s", "--json", stdin="\n".join([HI, *bad, HI]).encode() + b"\n\xff", status=1)

    assert json.loads(done.stdout) == {"session_id": "s", "events": 2, "bad_lines": [2, 3, 4, 5, 6, 7, 8, 9, 11]}
    assert "line 3: Invalid Message: content: field required" in done.stderr
    assert "SECRET" not in done.stderr
    assert store.session("s").meta.message_count == 2


def test_record_takes_awkward_values_and_fields_of_the_senders_own(cli, store):
    cli("record", "s", stdin=r'{"type":"tool_result","tool_call_id":"c","content":["\ud800\u0000",NaN],"trace":7}')

    record = stored(store)[1]
    assert (record["content"], record["altered"], record["trace"]) == (["\\ud800\x00", "NaN"], True, 7)


def test_show_piped_into_record_copies_a_session(cli, store):
    cli("demo")
    original = store.sessions()[0]
    cli("record", "copy", stdin=cli("show", "last", "--json").stdout)

    assert store.session("copy").meta.cost == original.cost
    assert texts(store.session("copy").context()) == texts(store.session(original.id).context())


def test_stored_text_is_never_terminal_codes_or_markup(root, emit):
    hostile = "\x1b]0;title\x07\x9b2J\r[/bad] list[int] :smile: \u202e"
    emit(
        hostile,
        es.SessionStarted(goal=hostile, tags={"t": hostile}),
        user(hostile, agent=hostile),
        calling("c", name=hostile),
    )
    emit(hostile, es.ToolResult(tool_call_id="c", content=hostile), es.Usage(model=hostile), es.Label(text=hostile))

    for arguments in (["ls"], ["show", "last"], ["show", "last", "--json"], ["cost", "--by", "model,tag:t"]):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "eventsink", "--root", root, *arguments]
        with (
            subprocess.Popen(command, stdout=theirs, env=os.environ | {"COLUMNS": "400", "TERM": "xterm"}),
            os.fdopen(ours, "rb") as screen,
        ):
            os.close(theirs)
            output = b""
            with contextlib.suppress(OSError):
                while chunk := screen.read1():
                    output += chunk
        text = output.decode()
        assert "[/bad] list[int] :smile:" in text
        assert not any(code in text for code in ("\x1b]", "\x07", "\x9b", "\r["))


def test_unpriced_is_never_shown_as_zero(cli, emit):
    emit("s", es.Usage(model="mine", input_tokens=5))

    output = cli("cost").stdout
    assert "unpriced" in output
    assert "$0" not in output


def test_a_damaged_session_is_named_and_the_rest_go_on(cli, store, emit):
    emit("good", es.Usage(model="m", cost_usd=1))
    emit("s", user("first"), user("second"))
    store.close()
    log_path(store).write_bytes(log_path(store).read_bytes().replace(b"first", b"fyrst"))

    assert f"{log_path(store)}, line 2, offset" in cli("verify", status=1).stdout
    assert "line 2" in cli("show", "s", status=1).stderr
    report = json.loads(cli("cost", "--json", status=1).stdout)
    assert (report["total"]["cost_usd"], report["complete"], report["skipped_sessions"]) == ("1", False, ["s"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["show", "nope"], 1, "eventsink ls"),
        (["show", "chat"], 2, "2 sessions begin with"),
        (["cost", "--by", "colour"], 2, "tag:KEY"),
        (["cost", "--tz", "Mars/Base"], 2, "IANA"),
        (["cost", "--since", "01/02/2026"], 2, "2026-12-25"),
        (["ls", "--tag", "acme"], 2, "KEY=VALUE"),
        (["record", "s", "missing.jsonl"], 2, "missing.jsonl"),
        (["record", ""], 2, "session id"),
        (["ls", "--root", "runs"], 2, "--root goes before the command"),
        (["search", "rm", "-rf"], 2, "put -- before them"),
        (["rewind", "chat-1"], 2, "--turn, --at and --uuid"),
        (["cost", "--explain"], 2, "one SESSION"),
        (["tools", "--full"], 2, "only with --calls"),
        (["export", "chat-1", "-o", "page"], 2, "--format"),
        (["export", "chat-1", "--format", "html", "-o", "-"], 2, "eventsink show"),
        (["rm", "chat-1"], 1, "Nothing was deleted"),
    ],
)
def test_mistakes_get_a_message_and_the_right_status(cli, emit, arguments, status, message):
    emit("chat-1", user())
    emit("chat-2", user())

    done = cli(*arguments, status=status)
    assert message in done.stderr
    assert done.stdout == ""


def test_an_empty_store_is_not_created_by_reading(cli, root):
    assert json.loads(cli("ls", "--json").stdout) == []
    assert json.loads(cli("cost", "--json").stdout)["rows"] == []
    assert not root.exists()


def test_the_demo_shows_all_five_kinds_in_a_scratch_root(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path), "EVENTSINK_ROOT": str(tmp_path / "precious")}
    output = subprocess.check_output([sys.executable, "-m", "eventsink", "demo"], env=env, text=True)

    (root,) = tmp_path.glob("eventsink-demo-*")
    (meta,) = es.EventStore(root).sessions()
    assert {"message", "tool_result", "usage", "compaction_boundary", "interrupt"} <= set(meta.event_counts)
    assert all(part in output for part in (str(root), "$0.0155", "run_tests", "compaction", "approval asked"))
    assert not (tmp_path / "precious").exists()


def test_an_empty_result_says_whether_the_store_is_empty(cli, root, emit):
    for command in ("cost", "search x", "verify", "seal"):
        assert f"No sessions in {root}" in cli(*command.split()).stderr
    emit("s", user())

    done = cli("cost")
    assert (done.stdout, "No responses" in done.stderr) == ("", True)


def test_sessions_are_arguments(cli, emit):
    for name in "abc":
        emit(name, es.Usage(model="m", cost_usd=1))

    assert json.loads(cli("cost", "a", "b", "a", "--json").stdout)["total"]["cost_usd"] == "2"
    assert "2 sessions, 4 records: ok" in cli("verify", "a", "c").stdout
    assert {json.loads(line)["session_id"] for line in cli("tail", "b", "c", "--json").stdout.splitlines()} == {
        "b",
        "c",
    }


def test_search_counts_days_in_a_zone(cli, emit):
    emit("s", user("needle", ts="2026-03-01T23:30:00Z"))

    for when, hits in ("2026-03-02", 1), ("2026-03-02T00:31", 0):
        assert (
            len(json.loads(cli("search", "needle", "--since", when, "--tz", "Europe/Paris", "--json").stdout)) == hits
        )


def test_export_reads_the_format_and_a_folder_from_the_path(cli, emit):
    emit("s", user("hello"))
    cli("export", "s", "-o", "notes.MD")
    cli("export", "s", "--format", "html", "-o", "pages/")

    assert Path("notes.MD").read_text().startswith("#")
    assert "<html" in Path("pages/s.html").read_text()


@pytest.mark.parametrize(
    ("command", "status"),
    [("ls", 0), ("search hi", 0), ("tools --calls", 0), ("cost --csv", 0), ("cost --budget 1", 1), ("seal", 0)],
)
def test_a_closed_pipe_is_silent_and_leaves_the_exit_status_alone(root, emit, command, status):
    emit("s", user("hi"), calling("c"), es.Usage(model="m", cost_usd=2))
    unread, output = os.pipe()
    os.close(unread)
    arguments = [sys.executable, "-m", "eventsink", "--root", root, *command.split()]
    done = subprocess.run(arguments, stdout=output, stderr=subprocess.PIPE)
    os.close(output)

    assert (done.returncode, done.stderr) == (status, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has a device that is always full")
def test_a_full_disk_for_the_output_is_told_once(root, emit):
    emit("s", user())
    with Path("/dev/full").open("wb") as full:
        arguments = [sys.executable, "-m", "eventsink", "--root", root, "seal"]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)

    assert (done.returncode, done.stderr) == (1, "eventsink: [Errno 28] No space left on device\n")


def test_ctrl_c_is_silent_and_keeps_what_was_recorded(root, store):
    arguments = [sys.executable, "-m", "eventsink", "--root", root, "record", "s"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(f"{HI}\n".encode())
        eventually(lambda: "s" in store and store.session("s").context())
        child.send_signal(signal.SIGINT)

        assert (child.wait(), child.stderr.read()) == (130, b"")
    assert texts(store.session("s").context()) == ["hé"]


def test_one_long_step_shows_progress_on_a_terminal(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)

    with busy("Exporting"):
        eventually(lambda: "Exporting" in screen.getvalue())


def test_help_lists_each_command_once_under_its_job(cli):
    sections = dict(re.findall(r"^(\w.*):\n((?:  \w.*\n)+)", cli("--help").stdout, re.MULTILINE))
    listed = {job: [line.split()[0] for line in lines.splitlines()] for job, lines in sections.items()}

    assert listed["Get started"] == ["demo", "serve"]
    assert sorted(name for names in listed.values() for name in names) == sorted(COMMANDS)


def test_a_flag_is_spelt_the_same_in_every_command():
    """Only `--format` repeats in one command and not in another: an import reads many, and an export writes one."""
    spellings = defaultdict(set)
    for command in COMMANDS.values():
        alone = typer.Typer(add_completion=False)
        alone.command()(command.load())
        for each in typer.main.get_command(alone).params:
            assert each.help, (command, each.name)
            if each.opts[0].startswith("--"):
                spellings[each.opts[0]].add((*each.opts, each.metavar, each.multiple or each.opts == ["--format"]))

    assert {flag: ways for flag, ways in spellings.items() if len(ways) > 1} == {}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_examples_work(store, root, emit, name):
    """Those that need a server or never end are only parsed; other tests run them."""
    examples = re.findall(rf"^ +(.*eventsink (?:--root runs )?{name}\b.*)", COMMANDS[name].load().__doc__, re.MULTILINE)
    emit("chat", user(), calling("c"), es.Usage(model="gpt-4o", input_tokens=9))
    Path("seals.jsonl").write_text(json.dumps(asdict(store.seal("chat"))))
    store.close()
    transcript = Transcript()
    transcript.user("hi")
    transcript.write()
    shutil.copytree("claude", "transcripts")
    shutil.move("claude", Path.home() / ".claude")
    if name == "restore":
        store.delete("chat")
        es.import_sessions(store)
    env = os.environ | {"EVENTSINK_ROOT": str(root), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    assert examples
    for example in examples:
        command = f"{example} --help" if re.search(r" (--server|-f|serve)\b", example) else example
        done = subprocess.run(command, shell=True, env=env, input=b"", capture_output=True)
        assert done.returncode == 0, (example, done.stderr)
