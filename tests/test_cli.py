import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
from helpers import calling, log_path, stored, texts, user

import eventsink as es
from eventsink.cli import COMMANDS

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
        "cache": {"hit_rate": "0", "saved_usd": "0", "requests_without_rates": 0},
        "unpriced_models": {},
        "unitemised": [],
        "unitemised_usd": "0",
        "inherited": es.CostTotals().to_json(),
    }
    assert "1 session, 4 records: ok" in cli("verify").stdout


def test_record_reads_a_file_as_people_save_it(cli, store, tmp_path):
    (tmp_path / "é v.jsonl").write_bytes(f"\ufeff{HI}\r\n\r\n  {HI}  ".encode())

    cli("record", "s", "é v.jsonl", env={"LC_ALL": "C"})
    assert texts(store.session("s").context()) == ["hé", "hé"]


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
    assert all(part in output for part in (str(root), "$0.0155", "run_tests", "compaction", "interrupt"))
    assert not (tmp_path / "precious").exists()


def test_every_command_has_an_example():
    assert all(
        f"eventsink {name}" in command.load().__doc__.replace("--root runs ", "") for name, command in COMMANDS.items()
    )
