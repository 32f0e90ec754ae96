import json
from datetime import timedelta
from decimal import Decimal

import pytest
from coding_agents import check_samples
from databases import change, changed_copy
from helpers import SAMPLES, needs_samples, texts

from eventsink import Message, ToolResult, import_sessions

START = 1767225600
SCHEMA = f"""
    CREATE TABLE sessions (id, source DEFAULT 'cli', model DEFAULT 'gpt-4o', model_config, parent_session_id, title,
        started_at DEFAULT {START}, end_reason, input_tokens, output_tokens, api_call_count);
    CREATE TABLE messages (id INTEGER PRIMARY KEY AUTOINCREMENT, session_id DEFAULT 's', role, content, tool_calls,
        tool_call_id, timestamp, active DEFAULT 1);
    INSERT INTO sessions (id) VALUES ('s');
"""
SUMS = f"""CREATE TABLE session_model_usage (session_id DEFAULT 's', model, billing_provider DEFAULT 'custom',
    task DEFAULT '', api_call_count, input_tokens, output_tokens DEFAULT 0, cache_read_tokens DEFAULT 0,
    cache_write_tokens DEFAULT 0, reasoning_tokens DEFAULT 0, estimated_cost_usd DEFAULT 0, actual_cost_usd DEFAULT 0,
    cost_status, first_seen DEFAULT {START + 2});"""
SUMMARY = "[CONTEXT COMPACTION] so far"


def rows(time, *contents, step=1, first=0, **fields):
    return [
        {"role": ("user", "assistant")[(first + n) % 2], "content": each, "timestamp": START + time + n * step} | fields
        for n, each in enumerate(contents)
    ]


@pytest.fixture
def db(tmp_path):
    return change(tmp_path / "hermes/state.db", SCHEMA, messages=rows(1, "one", "two", "three", "four")) / "state.db"


def imported(store, db, id_="s"):
    assert import_sessions(store, db).ok
    return store.session(id_)


@needs_samples
def test_real_files_match_the_ledger(store, tmp_path):
    halfway = """
        DELETE FROM messages WHERE id > 28 OR id IN (3, 4); UPDATE messages SET active = 1, compacted = 0;
        DELETE FROM session_model_usage WHERE task = 'compression';
        UPDATE session_model_usage SET api_call_count = 1, input_tokens = 9; UPDATE sessions SET input_tokens = 9;
    """
    check_samples(store, "hermes", earlier=changed_copy(SAMPLES / "coding-agents/hermes/home", tmp_path / "e", halfway))

    session = store.session("20261227_113115_1906fe")
    assert sum(meta.cost.requests for meta in store.sessions()) == 17
    assert [each.text[:9] for each in session.context()] == [
        "[CONTEXT ",
        "Go deeper",
        "Let me ch",
        '{"output"',
        "Done. The",
    ]
    assert [each.is_error for each in session.events(types=ToolResult)] == [False, True, False]


def test_a_sum_that_grows_is_corrected_and_is_not_priced_as_one_long_prompt(store, db):
    change(db, SUMS, session_model_usage=[{"model": "gemini-2.5-pro", "api_call_count": 1, "input_tokens": 100_000}])
    assert imported(store, db).meta.cost.cost_usd == Decimal("0.125")

    change(db, "UPDATE session_model_usage SET api_call_count = 10, input_tokens = 1000000")
    cost = imported(store, db).meta.cost

    assert (cost.requests, cost.input_tokens, cost.lower_bound_requests) == (10, 1_000_000, 1)
    assert cost.cost_usd == Decimal("1.25")


def test_an_older_versions_total_counts_once_after_an_upgrade(store, db):
    change(db, "UPDATE sessions SET input_tokens = 500, api_call_count = 2")
    assert imported(store, db).meta.cost.input_tokens == 500
    copied = {"model": "gpt-4o", "api_call_count": 2, "input_tokens": 500, "first_seen": START}
    new = {"model": "mine", "api_call_count": 2, "input_tokens": 7, "estimated_cost_usd": 0.5}

    change(db, SUMS + "UPDATE sessions SET input_tokens = 507, api_call_count = 4", session_model_usage=[copied, new])
    cost = imported(store, db).meta.cost

    assert (cost.requests, cost.input_tokens, cost.unpriced_requests, cost.cost_usd) == (4, 507, 0, Decimal("0.50125"))


@pytest.mark.parametrize(
    "written",
    [
        rows(10, SUMMARY, "three", "four", step=1e-6, first=1),
        rows(10, SUMMARY, first=1) + rows(3, "three", "four"),
        rows(10, f"[PRIOR CONTEXT]\nthree\n\n[END OF PRIOR CONTEXT]\n\n{SUMMARY}", "four", step=1e-6),
    ],
)
def test_a_compactions_copies_are_not_doubled_and_a_repeated_prompt_is_kept(store, db, written):
    imported(store, db)

    change(db, "UPDATE messages SET active = 0", messages=written + rows(20, "three", "five"))
    session = imported(store, db)

    assert texts(session.events(types=Message)) == ["one", "two", "three", "four", SUMMARY, "three", "five"]
    assert texts(session.context()) == [SUMMARY, "three", "four", "three", "five"]


@pytest.mark.parametrize(
    ("sql", "written"),
    [
        ("DELETE FROM messages", rows(10, "one", "two", "other", "end")),
        ("UPDATE messages SET active = 0 WHERE id > 2", rows(10, "other", "end")),
    ],
)
def test_what_was_undone_leaves_the_context_and_stays_in_the_history(store, db, sql, written):
    imported(store, db)

    change(db, sql, messages=written)
    session = imported(store, db)

    assert (texts(session.context()), len(session.events(types=Message))) == (["one", "two", "other", "end"], 6)


def test_a_branch_inherits_its_copies(store, db):
    branch = {"id": "b", "parent_session_id": "s", "model_config": '{"_branched_from": "s"}', "started_at": START + 9}
    parts = "\0json:" + json.dumps([{"type": "text", "text": "look"}])
    change(db, sessions=[branch], messages=rows(10, "one", "two", "three", "four", parts, session_id="b"))

    session = imported(store, db, "b")

    assert [each.text for each in session.events(types=Message) if not each.inherited] == ["look"]
    assert (session.meta.parent_session_id, session.meta.status) == ("s", "interrupted")


@pytest.mark.parametrize("fields", [{"tool_calls": "[{"}, {"content": b"\xff"}, {"timestamp": "soon"}])
def test_a_bad_row_is_reported_and_the_others_are_read(store, db, fields):
    change(db, messages=[rows(5, "five")[0] | fields, *rows(6, "six")])

    assert not import_sessions(store, db).ok
    assert texts(store.session("s").context()) == ["one", "two", "three", "four", "six"]


def test_every_profile_is_found_without_a_path(store, db, monkeypatch):
    (db.parent / "profiles").mkdir()
    change(db.parent / "profiles/work/state.db", SCHEMA.replace("'s'", "'w'"), messages=rows(1, "hello"))
    monkeypatch.setenv("HERMES_HOME", str(db.parent))

    assert sorted(import_sessions(store, format="hermes").imported) == ["s", "w"]


def test_a_killed_session_is_finished_once_it_is_idle(store, db, monkeypatch):
    change(db, messages=rows(5, "five"))
    with monkeypatch.context() as patch:
        patch.setattr("eventsink.formats.common.idle.IDLE_AFTER", timedelta(days=36500))
        assert imported(store, db).meta.status == "active"

    assert imported(store, db).meta.status == "interrupted"
