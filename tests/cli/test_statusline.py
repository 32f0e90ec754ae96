import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest
from claude_code_files import FORK, SESSION, Transcript, usage
from postgres_server import free_port
from roots import all_bytes
from typer.testing import CliRunner

import eventsink as es
from eventsink.cli import app
from eventsink.index.catalog import refresh
from eventsink.storage.files.paths import Root

SECRET = "sk-ant-api03-" + "a" * 40


def turn(transcript, words="pears"):
    """Add a turn that costs $0.30 and happens now."""
    now = datetime.now(UTC).isoformat()
    transcript.user(words, timestamp=now)
    name = f"msg-{transcript.agent or transcript.session}-{len(transcript.lines)}"
    transcript.reply(name, "yes", usage(output=0, input=100_000), timestamp=now)
    return transcript


def given(transcript, **more):
    return json.dumps({"session_id": transcript.session, "transcript_path": str(transcript.write())} | more)


def spend(store, session_id, usd, **fields):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit(session_id, es.Usage(model="m", cost_usd=usd, **fields))
    store.close()


@pytest.fixture
def line(cli):
    def run(transcript, *options, env=None, **more):
        stdin = given(transcript, **more) if isinstance(transcript, Transcript) else transcript
        (printed,) = cli("statusline", *options, stdin=stdin, env=env).stdout.splitlines()
        return printed

    return run


@pytest.mark.also_on_postgres
def test_it_imports_the_session_and_counts_what_others_write(store, line):
    main = turn(Transcript())
    figures, _, left = line(main).partition(" (")
    assert figures == "session $0.30 · today $0.30 · window $0.30"
    assert left.startswith(("5 h 0 min left", "4 h ", "3 h 59 min left"))  # it depends on the minute of the hour
    turn(Transcript(agent="scout"), "quinces").write()
    spend(store, "other", 5, lower_bound=True)

    printed = line(turn(main), rate_limits={"five_hour": {"used_percentage": 14.2, "resets_at": 3600}})

    assert printed.startswith("session $0.90 · today $5.90+ · window $0.90 (")
    assert printed.endswith(" · limit 14% until 01:00")
    assert b"quinces" in all_bytes(store)
    assert es.import_sessions(store, "claude").events == 0


def test_today_is_in_the_zone_that_is_named(store, line):
    now = datetime.now(UTC)
    hours = next(n for n in range(-11, 13) if now.astimezone(timezone(timedelta(hours=n))).hour == 2)
    spend(store, "other", 5, ts=now - timedelta(hours=4))
    assert "today $0.30" in line(main := turn(Transcript()), env={"EVENTSINK_TZ": f"Etc/GMT{-hours:+}"})
    assert "today $5.30" in line(main, "--tz", f"Etc/GMT{-((hours + 21) % 24 - 11):+}")
    assert "Unknown time zone" in line(main, "--tz", "Mars")


@pytest.mark.parametrize("stdin", [b"", b"\xff{", "[1]", '{"transcript_path": 3}'])
def test_bad_input_is_said_on_the_line(line, stdin):
    assert line(stdin).startswith("eventsink: Standard input must be")


def test_a_session_without_a_transcript_has_cost_nothing(store, line):
    spend(store, "other", 5)
    assert (
        line('{"session_id": "new", "transcript_path": "none.jsonl"}') == "session $0.00 · today $5.00 · window $0.00"
    )


@pytest.mark.also_on_postgres
def test_a_deleted_session_stays_deleted(store, line):
    line(main := turn(Transcript()))
    store.delete(SESSION)
    assert line(turn(main)) == "session deleted · today $0.00 · window $0.00"
    assert SESSION not in store


@pytest.mark.parametrize("how", ["usage_only", "redact", "old usage_only", "old redact", "rm", "flag"])
def test_text_that_was_withheld_stays_out(store, root, cli, line, how):
    main = turn(Transcript(), SECRET if how == "old redact" else "pears")
    if how == "rm":
        line(main)
        cli("rm", SESSION, "--keep-usage", "-y")
    elif how == "flag":
        line(main, "--usage-only")
    else:
        cli("import", main.write(), "--redact" if "redact" in how else "--usage-only")
    if "old" in how:
        shutil.rmtree(Path(root, "withheld-text"))

    assert line(turn(main, "quinces")).startswith("session $0.60 ")
    assert b"quinces" not in all_bytes(store)


def test_a_backup_knows_which_sessions_were_redacted(cli):
    cli("import", (main := turn(Transcript())).write(), "--redact")
    cli("backup", "copy")
    shutil.copytree("copy", "restored")
    printed = CliRunner().invoke(app, ["--root", "restored", "statusline"], input=given(turn(main, "quinces"))).stdout
    assert printed.startswith("session $0.60 ")
    assert b"quinces" not in all_bytes(es.EventStore("restored"))


def test_a_bad_line_is_named_but_not_one_that_is_being_written(line):
    stdin = given(main := turn(Transcript()))
    main.write(data=main.data + b'{"type": "us')
    assert "not up to date" not in line(stdin)
    main.write(data=main.data + b'{"type": "us\n')
    assert line(stdin).startswith("session $0.30+ ")
    assert "not up to date" in line(stdin)


def test_a_mask_in_the_transcripts_own_words_withholds_nothing(store, line):
    line(main := turn(Transcript(), "why does it say [REDACTED]?"))
    line(turn(main, "quinces"))
    assert b"quinces" in all_bytes(store)


@pytest.mark.also_on_postgres
def test_a_resumed_sessions_copy_is_not_charged_again(line):
    line(main := turn(Transcript()))
    resumed = Transcript(FORK, start=100)
    resumed.copy(main, sessionId=FORK)
    assert line(turn(resumed)).startswith("session $0.30 · today $0.60 ")


@pytest.mark.also_on_postgres
def test_a_locked_session_shows_what_is_stored(store, line):
    line(main := turn(Transcript()))
    with store.internals.writers.borrow(SESSION):
        printed = line(turn(main))
    assert printed.startswith("session $0.30+ · today $0.30+ ")
    assert printed.endswith("not up to date: another process is writing the session")
    store.close()
    assert line(main).startswith("session $0.60 · ")


def test_a_store_that_cannot_be_written_or_reached_is_named(root, line):
    line(main := turn(Transcript()))
    shutil.rmtree(root / "locks")
    (root / "locks").touch()
    printed = line(turn(main))
    assert printed.startswith("session $0.30+ · today $0.30+ ")
    assert "not up to date" in printed
    url = f"postgresql://ann:hunter2@127.0.0.1:{free_port()}/runs"
    done = CliRunner().invoke(app, ["--root", url, "statusline"], input=given(main))
    assert (done.exit_code, done.stdout.count("\n"), "refused" in done.stdout, "hunter2" in done.output) == (
        0,
        1,
        True,
        False,
    )


@pytest.mark.also_on_postgres
def test_several_at_once_count_each_response_once(store, cli, line):
    stdin = given(main := turn(turn(Transcript())))
    with ThreadPoolExecutor(4) as pool:
        assert all(each.startswith("session $0.") for each in pool.map(line, [stdin] * 4))
    assert line(main).startswith("session $0.60 · today $0.60 ")
    assert all(each.ok for each in store.verify())


@pytest.mark.parametrize(
    "at", ["eventsink.session.engine:Engine.flush", "eventsink.index.catalog.refresh:Refresh.save"]
)
def test_the_next_one_finishes_what_a_killed_one_began(store, spawn, line, at):
    line(main := turn(Transcript()))
    Path("input").write_text(given(turn(main)))
    module, method = at.split(":")
    code = f"import {module} as m\nm.{method} = lambda *a, **k: os._exit(9)\nsys.stdin = open('input')\n"
    assert spawn(code + "from eventsink.cli import app\napp(['--root', root, 'statusline'])").wait() == 9
    assert line(main).startswith("session $0.60 · today $0.60 ")
    assert all(each.ok for each in store.verify())


def test_a_cold_catalog_is_filled_over_several_calls_and_then_few_logs_are_checked(store, root, monkeypatch):
    def run():
        return CliRunner().invoke(app, ["--root", str(root), "statusline"], input=stdin).stdout

    for name in "abc":
        spend(store, name, 1)
    stdin, checked, versions = given(turn(Transcript())), set(), Root.versions
    monkeypatch.setattr("eventsink.cli.statusline.CATCH_UP_SECONDS", 0)
    monkeypatch.setattr(refresh, "SAVE_SECONDS", 0)
    assert run().startswith("session $0.30 · today ? · window ? · still reading")
    assert "today $3.30" in [run() for _ in range(3)][-1]

    spend(store, "b", 1)
    monkeypatch.setattr(Root, "versions", lambda self, keys: checked.update(keys) or versions(self, keys))
    assert "today $4.30" in run()
    assert checked <= {"b", SESSION}
    (root / "cache" / "catalog-bookmark.json").write_text('["x", 3]')
    assert "today $4.30" in run()
