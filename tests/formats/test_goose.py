import json
import sys
from decimal import Decimal

import pytest
from coding_agents import check_samples
from databases import change, changed_copy
from helpers import SAMPLES, needs_samples, texts

from eventsink import Message, ToolResult, import_sessions
from eventsink.formats.goose import IMPORTER

ID, START = "20250101_1_100000", 1735725600
SCHEMA = """
    CREATE TABLE sessions (id, name, session_type, working_dir, created_at, accumulated_input_tokens,
        accumulated_output_tokens, accumulated_cost, user_set_name DEFAULT 1, updated_at DEFAULT '2025-01-01 10:01:00');
    CREATE TABLE messages (id INTEGER PRIMARY KEY AUTOINCREMENT, message_id, session_id, role, content_json,
        created_timestamp, metadata_json);
    INSERT INTO sessions (id, name, working_dir, created_at)
        VALUES ('20250101_1', 'CLI Session', '/srv/shop', '2025-01-01 10:00:00');
"""
LEDGER = """CREATE TABLE usage_ledger (id INTEGER PRIMARY KEY, session_id DEFAULT '20250101_1', model,
    created_timestamp DEFAULT 1735725700, input_tokens, output_tokens, cost, cost_source);"""


def row(number, role, content, session="20250101_1", **flags):
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    fields = {"message_id": f"m{number}", "session_id": session, "role": role, "created_timestamp": START + number}
    return fields | {"content_json": json.dumps(parts), "metadata_json": json.dumps(flags)}


TALK = [row(1, "user", "one"), row(2, "assistant", "two"), row(3, "user", "three"), row(4, "assistant", "four")]


@pytest.fixture
def db(tmp_path):
    return change(tmp_path / "goose/sessions.db", SCHEMA, messages=TALK) / "sessions.db"


def imported(store, db):
    assert import_sessions(store, db).ok
    return store.session(ID)


@needs_samples
def test_real_files_match_the_ledger(store, tmp_path):
    seconds = dict(zip("12345678", (33, 36, 38, 41, 42, 43, 47, 49), strict=True))
    before_compaction = """
        DELETE FROM messages WHERE id > 54; DELETE FROM usage_ledger WHERE id > 15;
        UPDATE messages SET metadata_json = json_set(metadata_json, '$.agentVisible', json('true')), id = -id;
        UPDATE messages SET id = 100 - id;
        UPDATE sessions SET accumulated_input_tokens = 0, accumulated_output_tokens = 0;
    """
    earlier = changed_copy(SAMPLES / "coding-agents/goose/home", tmp_path / "earlier", before_compaction)

    check_samples(store, "goose", lambda id_: f"{id_}_1139{seconds[id_[-1]]}", earlier)

    parents = {meta.id: meta.parent_session_id for meta in store.sessions() if meta.parent_session_id}
    assert parents == {"20261227_5_113942": "20261227_4_113941", "20261227_7_113947": "20261227_1_113933"}
    assert store.session("20261227_6_113943").context()[0].text.startswith("## Goal")
    assert [each.is_error for each in store.session("20261227_2_113936").events(types=ToolResult)] == [False, True]


def test_a_compaction_that_rewrites_the_rows_doubles_nothing(store, db):
    imported(store, db)
    old = [each | {"metadata_json": '{"agentVisible": false}'} for each in TALK]
    new = [row(5, "user", "summary", userVisible=False), row(6, "assistant", "go on", userVisible=False)]

    change(db, "DELETE FROM messages", messages=[*old, *new, row(7, "user", "five"), row(8, "assistant", "six")])
    session = imported(store, db)

    assert texts(session.events(types=Message)) == ["one", "two", "three", "four", "summary", "go on", "five", "six"]
    assert texts(session.context()) == ["summary", "go on", "five", "six"]
    assert (session.meta.name, session.meta.status) == ("one", "completed")


def test_deleted_and_hidden_rows_leave_the_context_and_stay_in_the_history(store, db):
    imported(store, db)
    later = [row(5, "user", "edited"), row(6, "assistant", "notice", agentVisible=False)]

    change(db, "DELETE FROM messages WHERE id > 2", messages=later)
    session = imported(store, db)

    assert (texts(session.context()), len(session.events(types=Message))) == (["one", "two", "edited"], 6)


def test_a_total_from_before_the_ledger_counts_once(store, db):
    change(db, "UPDATE sessions SET accumulated_input_tokens = 500, accumulated_output_tokens = 50")
    assert imported(store, db).meta.cost.input_tokens == 500
    carried = {"input_tokens": 500, "output_tokens": 50, "cost_source": "carried_forward"}
    new = {"model": "gpt-4o", "input_tokens": 7, "output_tokens": 3, "cost": 0.25, "cost_source": "provider_reported"}
    totals = "UPDATE sessions SET accumulated_input_tokens = 507, accumulated_output_tokens = 53"

    change(db, LEDGER + totals, usage_ledger=[carried, new])
    cost = imported(store, db).meta.cost

    assert (cost.input_tokens, cost.output_tokens, cost.unpriced_requests) == (507, 53, 1)
    assert cost.cost_usd == Decimal("0.25")


def test_a_fork_inherits_and_its_title_and_lost_response_are_marked(store, db):
    copies = [each | {"session_id": "20250101_2"} for each in TALK[:2]]
    fork = {"id": "20250101_2", "working_dir": "/srv", "created_at": "2025-01-01T10:00:08+00:00", "user_set_name": 0}
    change(db, sessions=[fork], messages=[*copies, row(9, "user", "other", "20250101_2")])

    imported(store, db)
    session = store.session("20250101_2_100008")

    assert [bool(each.inherited) for each in session.events(types=Message)] == [True, True, False]
    assert (session.meta.parent_session_id, session.meta.status) == (ID, "interrupted")
    assert [(each.cause, each.requests) for each in store.costs().unpriced] == [("not_recorded", 2)]


@pytest.mark.parametrize("content", ["[{", "null", "[1]", None, b"\xff"])
def test_a_bad_row_is_reported_and_the_others_are_read(store, db, content):
    change(db, messages=[row(5, "user", "") | {"content_json": content}, row(6, "assistant", "six")])

    assert not import_sessions(store, db).ok
    assert texts(store.session(ID).context()) == ["one", "two", "three", "four", "six"]


def test_usual_places(monkeypatch, tmp_path):
    monkeypatch.delenv("GOOSE_PATH_ROOT", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("APPDATA", str(tmp_path))
    for platform, folder in (("darwin", "goose"), ("win32", "Block/goose/data")):
        monkeypatch.setattr(sys, "platform", platform)
        assert IMPORTER.usual_places() == [tmp_path / folder / "sessions/sessions.db"]
