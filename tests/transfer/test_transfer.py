"""What holds for the import and export of every format."""

import json
import os
import shutil

import pytest
from helpers import jsonl, log_path, texts, user
from recursive_files import entry, write_session

import eventsink as es
from eventsink import import_sessions

FIRST = [entry(1, "user", "héllo"), entry(2, "assistant", "hi", usage={"input_tokens": 10, "output_tokens": 2})]
LATER = [entry(3, "user", "more"), entry(4, "assistant", "done", usage={"input_tokens": 20, "output_tokens": 3})]


@pytest.fixture
def source(tmp_path):
    return write_session(tmp_path / "my sessions é" / "run-1", *FIRST)


def context(store):
    return texts(store.session("run-1").context())


def test_importing_again_adds_only_what_is_new(store, source):
    import_sessions(store, source)
    before = log_path(store, "run-1").read_bytes()
    assert import_sessions(store, source).unchanged == ["run-1"]
    shutil.rmtree(store.root / "cache")
    assert import_sessions(store, source).unchanged == ["run-1"]
    assert log_path(store, "run-1").read_bytes() == before

    write_session(source, *FIRST, *LATER)

    assert import_sessions(store, source).events == 3
    assert context(store) == ["héllo", "hi", "more", "done"]
    assert store.session("run-1").meta.cost.input_tokens == 30


def test_a_session_folder_removed_by_hand_is_imported_again(store, source):
    import_sessions(store, source)
    shutil.rmtree(store.session("run-1").session_dir)

    assert import_sessions(store, source).imported == ["run-1"]


def test_what_the_program_dropped_leaves_the_context_and_stays_on_the_bill(store, source, emit):
    import_sessions(store, write_session(source, *FIRST, *LATER))
    emit("run-1", user("said here"))
    import_sessions(store, write_session(source, *FIRST, updated_at="2026-03-01T09:00:00Z"))

    assert context(store) == ["héllo", "hi", "said here"]
    assert store.session("run-1").meta.cost.input_tokens == 30


def test_an_older_copy_adds_to_the_history_alone(store, source, tmp_path):
    import_sessions(store, write_session(source, *FIRST, updated_at="2026-03-01T09:00:00Z", status="completed"))
    import_sessions(store, write_session(tmp_path / "backup", *FIRST, *LATER, name="Old name"))

    meta = store.session("run-1").meta
    assert context(store) == ["héllo", "hi"]
    assert (meta.message_count, meta.name, meta.cost.input_tokens) == (4, "héllo", 30)


@pytest.mark.parametrize("keep_usage", [False, True])
def test_a_deleted_session_stays_deleted_until_something_new_is_said(store, source, keep_usage):
    import_sessions(store, source)
    store.delete("run-1", keep_usage=keep_usage)
    write_session(source, *FIRST, updated_at="2999-01-01T00:00:00Z", first_prompt="héllo")

    assert import_sessions(store, source).withheld == ["run-1"]
    assert ("run-1" in store) == keep_usage

    import_sessions(store, write_session(source, *FIRST, entry(3, "user", "new", timestamp="2999-01-01T00:00:00Z")))
    assert context(store) == ["new"]
    assert not any(text in log_path(store, "run-1").read_text() for text in ("héllo", "Sort the mail"))


def test_a_deleted_session_without_times_stays_deleted_when_its_file_is_touched(store, tmp_path):
    old = tmp_path / "old.json"
    old.write_text(json.dumps({"goal": "g", "steps_consumed": 1, "transcript": [{"role": "user", "content": "hi"}]}))
    import_sessions(store, old)
    store.delete("old")
    os.utime(old, (2**32, 2**32))

    assert import_sessions(store, old).withheld == ["old"]


@pytest.mark.parametrize(
    "bad",
    [b"{oops", b"[1]", b"\xff\xfe\xfd", b'{"role":"user"}', b'{"role":"user","content":5}', b"[" * 100_000, b"\0" * 9],
    ids=lambda bad: repr(bad[:20]),
)
def test_a_bad_line_costs_only_itself(cli, store, source, bad):
    transcript = source / "transcript.jsonl"
    transcript.write_bytes(data := bad + b"\n" + jsonl(FIRST[0]) + bad + b"\n" + jsonl(FIRST[1]))

    done = cli("import", source, status=1)

    assert f"{transcript}, line 3: " in done.stderr
    assert "2 bad lines" in done.stdout
    assert context(store) == ["héllo", "hi"]
    assert transcript.read_bytes() == data


def test_a_line_past_the_limit_is_named_and_the_next_is_read(store, source):
    with (source / "transcript.jsonl").open("ab") as file:
        file.truncate(file.tell() + 65 * 2**20)
        file.write(b"\n" + jsonl(LATER[0]))

    (bad,) = import_sessions(store, source).bad_lines
    assert (bad.line, "64 MiB" in bad.reason) == (3, True)
    assert context(store) == ["héllo", "hi", "more"]


def test_a_half_written_line_is_imported_once_it_is_whole(store, source):
    whole = jsonl(*FIRST, LATER[0])
    (source / "transcript.jsonl").write_bytes(whole[:-20])
    report = import_sessions(store, source)
    (source / "transcript.jsonl").write_bytes(whole)
    import_sessions(store, source)

    assert (report.ok, len(report.bad_lines)) == (True, 1)
    assert context(store) == ["héllo", "hi", "more"]


def test_crlf_a_bom_blank_lines_and_no_last_newline_read_like_a_clean_file(store, source, tmp_path):
    clean = es.EventStore(tmp_path / "clean")
    import_sessions(clean, source)
    for file in source.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n \r\n").rstrip())

    assert import_sessions(store, source).bad_lines == []
    assert log_path(store, "run-1").read_bytes() == log_path(clean, "run-1").read_bytes()


def test_tags_and_redaction_apply_to_what_is_imported(cli, store, source):
    secret = "sk-" + "A1" * 20
    write_session(source, entry(1, "user", f"use {secret}"))
    cli("import", source, "--redact", "--tag", "team=a")
    updated = store.session("run-1").meta.updated_at
    cli("import", source, "--redact", "--tag", "laptop=7")

    meta = store.session("run-1").meta
    assert (meta.tags, meta.updated_at) == ({"team": "a", "laptop": "7"}, updated)
    assert not any(secret.encode() in file.read_bytes() for file in store.root.rglob("*") if file.is_file())


def test_links_that_go_round_in_a_circle_end(store, source, tmp_path):
    (source / "loop").symlink_to(source.parent)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "here").symlink_to(source.parent)

    assert import_sessions(store, tmp_path / "linked").imported == ["run-1"]


def test_wrong_calls_say_what_to_do(cli, root, source, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "data.jsonl").write_text('{"a": 1}\n')

    assert "recursive" in cli("import", tmp_path / "other", status=1).stderr
    assert "not a file or a folder" in cli("import", tmp_path / "absent", status=2).stderr
    assert "Use one of" in cli("import", source, "--format", "doc", status=2).stderr
    assert not root.exists()


def test_an_export_overwrites_nothing_unasked(cli, source, tmp_path):
    cli("import", source)
    export = ["export", "last", "--format", "recursive", "-o", tmp_path / "out"]
    files = json.loads(cli(*export, "--json").stdout)["files"]

    assert "--force" in cli(*export, status=1).stderr
    assert f"Wrote {files[0]}" in cli(*export, "--force").stdout
    assert "Name a folder" in cli(*export[:-1], "one.jsonl", status=2).stderr
