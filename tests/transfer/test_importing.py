"""What holds for large and repeated imports, and for merging roots."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from claude_code_files import FORK, SESSION, Transcript, chat, usage
from helpers import assistant, eventually, log_path, texts, user

from eventsink import (
    ContextSet,
    EventStore,
    NothingToImportError,
    SessionPersistenceSink,
    Usage,
    UsageCorrection,
    import_sessions,
    redact_secrets,
)


@pytest.fixture
def laptop(tmp_path):
    return EventStore(tmp_path / "laptop")


def record(store, *events, session="s"):
    with SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit(session, *events)


def everything_in(root):
    return b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())


def history(count):
    """Large enough to be shared among processes."""
    for number in range(count):
        t = Transcript(f"{number:08}-0000-4000-8000-000000000000")
        for turn in range(10):
            t.user("x" * 50_000)
            t.reply(f"m-{number}-{turn}", "ok")
        t.write()


def start(root, *arguments):
    command = [sys.executable, "-m", "eventsink", "--root", root, "import", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def test_usage_only_keeps_the_bill_and_no_text_until_a_full_import(store, root):
    t = chat(turns=2)
    t.note("custom-title", customTitle="question time")
    path = t.write()

    import_sessions(store, path, usage_only=True, tags={"person": "a"})

    meta = store.session(SESSION).meta
    assert (meta.cost.requests, meta.workspace, meta.status, meta.tags) == (2, "/srv/app", "completed", {"person": "a"})
    assert b"question" not in everything_in(root)
    import_sessions(store, path)
    full = store.session(SESSION).meta
    assert (full.cost, full.message_count, full.name, full.status) == (meta.cost, 4, "question time", "completed")


def test_a_cleaned_up_file_stays_on_the_bill(store):
    gone = chat().write()
    chat(FORK).write()
    import_sessions(store, "claude")
    gone.unlink()

    assert import_sessions(store, "claude").events == 0
    assert store.costs().total.requests == 2


def test_a_killed_import_in_several_processes_leaves_none_behind_and_resumes(root, store, cli):
    history(50)
    process = start(root, "claude", "--processes", "2")
    eventually(store.internals.backend.keys)
    process.kill()
    process.communicate(timeout=30)  # returns only once the workers have closed their copies of the pipes

    racing = start(root, "claude", "--processes", "2")
    cli("import", "claude", "--processes", "2", "--redact")

    assert (racing.communicate()[1], racing.returncode) == ("", 0)
    assert {(meta.message_count, meta.cost.requests) for meta in store.sessions()} == {(20, 10)}
    assert store.costs().total.requests == 500
    assert all(result.ok for result in store.verify())


def test_watch_waits_for_files_follows_them_and_stops_on_ctrl_c(root, store):
    Path("claude").mkdir()
    process, t = start(root, "claude", "--watch", "--json"), chat()
    try:
        assert "Waiting" in process.stderr.readline()
        t.write()
        assert json.loads(process.stdout.readline())["imported"] == [SESSION]
        t.reply("m2", "more", usage(5))
        t.write(data=t.data + b'{"half')
        assert json.loads(process.stdout.readline())["ok"]
    finally:
        os.killpg(process.pid, signal.SIGINT)

    assert (process.communicate(timeout=30), process.returncode) == (("", ""), 0)
    assert store.session(SESSION).meta.cost.output_tokens == 15


def test_another_root_is_copied_byte_for_byte_and_then_carried_on(store, laptop):
    record(laptop, user("one"), Usage(model="gpt-4o", input_tokens=10), session="chat:É")
    import_sessions(store, laptop.root)
    record(laptop, assistant("two"), session="chat:É")

    assert import_sessions(store, laptop.root).events == 1

    assert log_path(store, "chat:É").read_bytes() == log_path(laptop, "chat:É").read_bytes()
    assert [result.ok for result in store.verify([laptop.seal("chat:É")])] == [True]
    with pytest.raises(NothingToImportError):
        import_sessions(store, store.root)


def test_copies_that_have_gone_separate_ways_are_merged_by_event(store, laptop):
    record(laptop, user("one"), spent := Usage(model="gpt-4o", input_tokens=10))
    import_sessions(store, laptop.root, tags={"person": "a"})
    record(store, user("here"))
    record(laptop, dropped := user("dropped"), user("there"))
    record(laptop, ContextSet(remove=[dropped.uuid]), UsageCorrection(usage_uuid=spent.uuid, input_tokens=5))

    assert [import_sessions(store, laptop.root).events for _ in range(2)] == [4, 0]

    session = store.session("s")
    assert texts(session.context()) == ["one", "here", "there"]
    assert (session.meta.cost, session.meta.tags) == (laptop.session("s").meta.cost, {"person": "a"})


@pytest.mark.parametrize("here", [None, 1, 2])
def test_two_roots_that_imported_one_growing_file_count_it_once(store, laptop, here):
    t = Transcript()
    for lines, output in enumerate((5, 100), 1):
        t.reply("m1", "part", usage(output), stop="end_turn" if output == 100 else None)
        import_sessions(laptop, t.write())
        if here and lines <= here:
            import_sessions(store, t.write(), tags={"person": "a"})

    import_sessions(store, laptop.root, usage_only=here is None)

    assert store.session(SESSION).meta.cost == laptop.session(SESSION).meta.cost
    assert store.costs().total.output_tokens == 100


def test_a_damaged_session_of_another_root_is_named_and_comes_over_once_repaired(store, laptop):
    for words in ("one", "two", "three"):
        record(laptop, user(words))
    record(laptop, user(), session="sound")
    log_path(laptop).write_bytes(log_path(laptop).read_bytes().replace(b'"two"', b'"owt"'))

    report = import_sessions(store, laptop.root)
    assert (report.imported, "line 3" in report.failed[0].error) == (["sound"], True)

    laptop.repair("s")
    assert import_sessions(store, laptop.root).ok
    assert (texts(store.session("s").context()), store.session("s").verify().ok) == (["one", "three"], True)


@pytest.mark.parametrize("how", ["copied", "redacted", "diverged"])
def test_a_log_that_has_lost_its_tail_is_imported_as_far_as_it_goes_and_reported(store, laptop, how):
    record(laptop, user("one"), Usage(model="gpt-4o", input_tokens=10))
    shortened = log_path(laptop).read_bytes()
    record(laptop, user("two"))
    whole = log_path(laptop).read_bytes()
    log_path(laptop).write_bytes(shortened)
    own = ["here"] if how == "diverged" else []
    for words in own:
        record(store, user(words))

    def run():
        return import_sessions(store, laptop.root, redact=redact_secrets if how == "redacted" else None)

    first, again = run(), run()

    assert (first.imported, again.imported, again.unchanged) == (["s"], [], [])
    assert first.failed == again.failed
    assert [(each.file, "ends after record 3" in each.error) for each in first.failed] == [
        (str(log_path(laptop)), True)
    ]
    assert (texts(store.session("s").context()), store.costs().total.input_tokens) == ([*own, "one"], 10)
    log_path(laptop).write_bytes(whole)
    assert run().ok
    assert texts(store.session("s").context()) == [*own, "one", "two"]


def test_a_session_deleted_here_is_not_copied_back(store, laptop):
    record(laptop, user("secret"))
    import_sessions(store, laptop.root)
    store.delete("s")

    assert import_sessions(store, laptop.root).withheld == ["s"]
    assert "s" not in store
