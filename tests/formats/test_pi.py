import json
from datetime import timedelta
from decimal import Decimal

import pytest
from coding_agents import check_samples
from helpers import jsonl, needs_samples, texts
from pi_entries import HEADER, asked, entry, said

from eventsink import Message, ToolResult, import_sessions
from eventsink.formats.pi import IMPORTER
from eventsink.testing import check_importer

START = [HEADER, asked(1, None, "one"), said(2, 1, "two")]


@pytest.fixture
def load(store, tmp_path):
    def load(entries, **totals):
        (folder := tmp_path / "pi").mkdir()
        (folder / "s.jsonl").write_bytes(jsonl(*entries))
        check_importer(IMPORTER, folder, {"s": totals})
        import_sessions(store, folder)
        assert [event.native for event in store.session("s") if event.native_format == "pi"] == entries
        return store.session("s")

    return load


@needs_samples
def test_real_files_match_the_ledger(store):
    for id_, expected in check_samples(store, "pi").items():
        meta = store.session(id_).meta
        status = "interrupted" if expected["scenario"] == "killed" else "completed"
        assert (meta.parent_session_id, meta.status) == (expected.get("parent"), status)
    assert store.costs().complete


def test_an_abandoned_branch_is_billed_and_leaves_the_context(load):
    summary = entry(5, 2, "branch_summary", summary="tried three", usage={"input": 1, "output": 5})
    entries = [*START, asked(3, 2, "three"), said(4, 3, "four"), summary, asked(6, 5, "six"), said(7, 6, "seven")]

    session = load(entries, requests=4, output_tokens=35)

    assert texts(session.context()) == ["one", "two", "tried three", "six", "seven"]


@pytest.mark.parametrize(
    ("parent", "context"),
    [(6, ["short", "three", "four", "six"]), (4, ["one", "two", "three", "four"]), (None, [])],
)
def test_a_branch_has_only_its_own_compactions(load, parent, context):
    cut = entry(5, 4, "compaction", summary="short", firstKeptEntryId="e3")
    entries = [*START, asked(3, 2, "three"), said(4, 3, "four"), cut, asked(6, 5, "six"), asked(7, 2, "aside")]

    session = load([*entries, asked(8, parent, "back")], requests=3, unpriced_requests=1)

    assert texts(session.context()) == [*context, "back"]


def test_a_compaction_keeps_from_an_entry_that_is_no_message_and_drops_an_earlier_summary(load):
    entries = [*START, entry(3, 2, "custom"), asked(4, 3, "four")]
    entries += [entry(n, n - 1, "compaction", summary=f"cut {n}", firstKeptEntryId="e3") for n in (5, 6)]

    assert texts(load(entries).context()) == ["cut 6", "four"]


def test_a_fork_names_a_parent_on_windows_and_pays_only_for_its_own(store, tmp_path):
    header = HEADER | {"id": "f", "timestamp": "2026-01-05T10:00:03Z", "parentSession": r"C:\a_b\2026-01-05_s.jsonl"}
    (folder := tmp_path / "pi").mkdir()
    (folder / "s.jsonl").write_bytes(jsonl(*START))
    (folder / "f.jsonl").write_bytes(jsonl(header, *START[1:], asked(4, 2, "four"), said(5, 4, "five")))

    check_importer(IMPORTER, folder, {"s": {"requests": 1}, "f": {"requests": 1}})
    import_sessions(store, folder)

    assert (store.session("f").meta.parent_session_id, store.costs().inherited.requests) == ("s", 0)


def test_usage_is_counted_wherever_it_is_and_only_a_providers_cost_is_believed(load):
    cached = {"input": 0, "cacheWrite": 30, "cacheWrite1h": 20, "cost": {"total": 0.5, "totalFromProvider": True}}
    warming = entry(3, 2, "usage", provider="openai", model="gpt-4o", usage={"input": 1000, "cost": {"total": 9}})
    entries = [*START[:2], said(2, 1, "two", usage=cached), warming]

    load(entries, cache_write_tokens=10, cache_write_1h_tokens=20, cost_usd=Decimal("0.5025"))


@pytest.mark.parametrize(
    ("reason", "text", "status", "requests"), [("error", "", "failed", 0), ("aborted", "ha", "interrupted", 1)]
)
def test_a_refused_request_is_free_and_one_that_broke_off_is_marked(load, reason, text, status, requests):
    entries = [*START[:2], said(2, 1, text, stopReason=reason, usage={"input": 0, "output": 0})]

    assert load(entries, requests=requests, lower_bound_requests=requests).meta.status == status


def test_commands_are_shown_as_typed_and_what_was_not_sent_is_not_in_the_context(load):
    skill = '<skill name="tidy" location="/s.md">\nBe neat.\n</skill>\n\nthe cart'
    shell = {"role": "bashExecution", "command": "env", "output": "A=1", "excludeFromContext": True}
    entries = [*START, entry(3, 2, message=shell), asked(4, 3, skill), entry(5, 4, "session_info", name="Cart")]

    session = load([*entries, entry(6, 5, "context_edit", targetId="e2", replacement=None), START[1]])

    typed = [each.text for each in session.events(types=Message) if each.role == "user" and not each.synthetic]
    assert (typed, session.meta.name) == (["one", "!!env", "/skill:tidy the cart"], "Cart")
    assert texts(session.context()) == ["one", "/skill:tidy the cart", skill]


def test_a_tool_has_its_error_and_its_time(load):
    call = {"type": "toolCall", "id": "c", "name": "read", "arguments": {}}
    result = {"role": "toolResult", "toolCallId": "c", "isError": True, "durationMs": 250, "timestamp": 1767607203000}

    session = load([*START[:2], said(2, 1, [call], stopReason="toolUse"), entry(3, 2, message=result)])

    (found,) = session.events(types=ToolResult)
    assert (found.is_error, (found.audit.finished_at - found.audit.started_at).total_seconds()) == (True, 0.25)
    assert session.context()[1].tool_calls[0].side_effect == "read_only"


@pytest.mark.parametrize(("year", "status"), [("2026", "interrupted"), ("2999", "active")])
def test_a_session_that_stops_in_mid_turn_is_interrupted_once_it_is_old(load, year, status):
    assert load([HEADER, START[1] | {"timestamp": f"{year}-01-05T10:00:01Z"}]).meta.status == status


def test_an_unchanged_file_is_finished_by_an_import_after_it_has_become_idle(store, tmp_path, monkeypatch):
    (path := tmp_path / "s.jsonl").write_bytes(jsonl(*START[:2]))
    statuses = []
    for patience in (timedelta.max, timedelta(days=-1)):
        monkeypatch.setattr("eventsink.formats.common.idle.IDLE_AFTER", patience)
        import_sessions(store, path)
        statuses.append(store.session("s").meta.status)

    assert statuses == ["active", "interrupted"]


def test_a_file_with_only_bookkeeping_makes_no_session(store, tmp_path):
    (path := tmp_path / "s.jsonl").write_bytes(jsonl(HEADER, entry(1, None, "model_change", modelId="gpt-4o")))

    report = import_sessions(store, path, tags={"team": "shop"})

    assert (report.ok, report.imported, list(store.sessions())) == (True, [], [])


def test_a_lost_line_does_not_empty_the_context(store, tmp_path):
    (path := tmp_path / "s.jsonl").write_bytes(jsonl(*START) + b"{torn\n" + json.dumps(asked(4, 3, "four")).encode())

    import_sessions(store, path)

    assert texts(store.session("s").context()) == ["one", "two", "four"]
