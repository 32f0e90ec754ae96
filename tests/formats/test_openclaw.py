import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import zstandard
from coding_agents import check_samples
from helpers import SAMPLES, jsonl, needs_samples, texts
from pi_entries import HEADER, asked, entry, said

from eventsink import import_sessions
from eventsink.formats.openclaw import IMPORTER
from eventsink.testing import check_importer

START = [HEADER, asked(1, None, "one"), said(2, 1, "two")]
SCHEMA = """
    CREATE TABLE transcript_events (session_id, seq, event_json, event_zstd);
    CREATE TABLE session_windows (session_id, session_key, transcript_updated_at, display_name, spawned_by);
    CREATE TABLE session_nodes (
        session_key, current_session_id, label, display_name, spawned_by, fork_source_session_id);
"""


def database(folder, sessions, sql=""):
    folder.mkdir()
    with closing(sqlite3.connect(folder / "openclaw-agent.sqlite")) as db, db:
        db.executescript(SCHEMA)
        for id_, entries in sessions.items():
            db.execute("INSERT INTO session_windows (session_id, session_key) VALUES (?, ?)", (id_, f"key {id_}"))
            db.execute("INSERT INTO session_nodes (current_session_id, session_key) VALUES (?, ?)", (id_, f"key {id_}"))
            for seq, each in enumerate(entries):
                stored = (None, each) if isinstance(each, bytes) else (json.dumps(each), None)
                db.execute("INSERT INTO transcript_events VALUES (?, ?, ?, ?)", (id_, seq, *stored))
        db.executescript(sql)
    return folder


def packed(value, **options):
    return zstandard.ZstdCompressor(**options).compress(json.dumps(value).encode())


@needs_samples
def test_real_files_match_the_ledger(store, tmp_path, cli):
    earlier = shutil.copytree(
        SAMPLES / "coding-agents/openclaw/home", tmp_path / "earlier", copy_function=shutil.copyfile
    )
    with closing(sqlite3.connect(next(earlier.rglob("*.sqlite")))) as db, db:
        db.execute("DELETE FROM transcript_events WHERE seq > 5")

    check_samples(store, "openclaw", earlier=earlier)

    assert [(each.cause, each.requests) for each in store.costs().unpriced] == [("not_recorded", 1)]
    (marked,) = (meta.id for meta in store.sessions() if meta.cost.unpriced_requests)
    assert "openclaw does not record the usage of" in cli("show", marked).stdout


def test_compressed_entries_rewinds_and_notices_are_read_as_the_database_grows(store, tmp_path):
    notice = said(6, 5, "sent", provider="openclaw", model="delivery-mirror", usage={"input": 0, "output": 0})
    later = [packed(asked(3, 2, "three")), said(4, 3, "four"), entry(5, 4, "leaf", targetId="e3"), notice]
    folder = database(tmp_path / "now", {"s": [*START, *later], "empty": []})

    check_importer(IMPORTER, folder, {"s": {"requests": 2}}, earlier=database(tmp_path / "then", {"s": START}))
    import_sessions(store, folder)

    assert texts(store.session("s").context()) == ["one", "two", "three", "sent"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (packed(asked(3, 2, "x" * 5_000_000)), "limit of 4 MiB"),
        (packed(asked(3, 2, "x" * 5_000_000), write_content_size=False), "limit of 4 MiB"),
        (b"damaged", "not a JSON object"),
        (packed(asked(3, 2, "three"))[:-9], "not a JSON object"),
        (packed([]), "not a JSON object"),
    ],
    ids=["large", "large without a size", "damaged", "cut short", "a list"],
)
def test_a_bad_compressed_entry_costs_only_itself(store, tmp_path, data, reason):
    report = import_sessions(store, database(tmp_path / "claw", {"s": [*START, data, asked(4, 3, "four")]}))

    assert [(each.line, reason in each.reason) for each in report.bad_lines] == [(4, True)]
    assert texts(store.session("s").context()) == ["one", "two", "four"]


def test_a_killed_session_is_finished_once_it_is_idle(store, tmp_path, monkeypatch):
    now = datetime.now(UTC)
    unanswered = [*START, asked(3, 2, "three") | {"timestamp": now.isoformat()}]
    sql = f"UPDATE session_windows SET transcript_updated_at = {int(now.timestamp() * 1000)}"
    import_sessions(store, folder := database(tmp_path / "claw", {"s": unanswered}, sql))
    assert store.session("s").meta.status == "active"

    monkeypatch.setattr("eventsink.formats.common.idle.IDLE_AFTER", timedelta())
    import_sessions(store, folder)

    assert store.session("s").meta.status == "interrupted"


def test_forks_and_subagents_name_their_parent(store, tmp_path):
    fork = [HEADER | {"id": "f", "timestamp": "2026-01-05T10:00:03Z"}, *START[1:], said(4, 2, "four")]
    sql = """UPDATE session_nodes SET fork_source_session_id = 's', label = 'Retry' WHERE session_key = 'key f';
        UPDATE session_windows SET spawned_by = 'key s' WHERE session_id = 'c'"""

    import_sessions(
        store, database(tmp_path / "claw", {"s": START, "f": fork, "c": [HEADER, said(9, None, "hi")]}, sql)
    )

    found = {meta.id: (meta.parent_session_id, meta.cost.requests) for meta in store.sessions()}
    assert (found, store.session("f").meta.name) == ({"s": (None, 1), "f": ("s", 1), "c": ("s", 1)}, "Retry")


def test_an_older_file_is_openclaws_and_is_not_doubled_by_its_move_to_the_database(store, tmp_path):
    (old := tmp_path / "agents/main/sessions").mkdir(parents=True)
    (old / "s.jsonl").write_bytes(jsonl(*START))

    import_sessions(store, old)
    report = import_sessions(store, database(tmp_path / "claw", {"s": START}))

    assert (store.session("s").meta.program, report.events) == ("openclaw", 0)
