"""`format-1/` was written by the release that fixed format 1. Never change it: every release must read it like this."""

import json
import shutil
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest
from helpers import user

import eventsink as es

FROZEN = Path(__file__).parent / "format-1"
TYPES = """message tool_result usage compaction_boundary interrupt approval session_started session_updated
    session_finished interrupt_cleared state_saved state_deleted context_set usage_correction running_total repair
    model_change thinking_level_change label custom"""
SUBAGENT = ["sub1", "sub2"]
EXPECTED = {  # each lane's context, and the cost
    "Every type:1": ({None: ["summary", "a1", "q2"], "lane-1": SUBAGENT}, "0.268025"),
    "fork": ({None: ["q1", "call", "result", "a1", "f1"], "lane-1": SUBAGENT}, "1"),
    "repaired": ({None: ["r-o", "r-t"]}, "0"),
    "bill-only": ({None: []}, "2"),
}


@pytest.fixture(params=["as written", "logs alone"])
def frozen(request, root, store):
    shutil.copytree(FROZEN / "root", root)
    for meta in root.glob("sessions/*/meta.json") if request.param == "logs alone" else ():
        meta.unlink()
    return store


def test_it_holds_every_type_and_each_reads_as_its_own_class(frozen):
    events = [event for meta in frozen.sessions() for event in frozen.session(meta.id)]

    assert {event.type for event in events if not isinstance(event, es.UnknownEvent)} == set(TYPES.split())
    assert [event.type for event in events if isinstance(event, es.UnknownEvent)] == ["from_the_future"]


def test_it_verifies_against_its_seals(frozen):
    results = frozen.verify(es.read_seals(FROZEN / "seals.jsonl"))

    assert {each.session_id: each.ok and each.sealed_records > 0 for each in results} == dict.fromkeys(EXPECTED, True)


@pytest.mark.parametrize("session_id", EXPECTED)
def test_contexts_and_meta_are_the_same_and_it_takes_new_events(frozen, session_id):
    session, (contexts, dollars) = frozen.session(session_id), EXPECTED[session_id]
    then = json.loads((FROZEN / "root" / session.session_dir.relative_to(frozen.root) / "meta.json").read_bytes())

    assert {lane.agent_id: [e.uuid for e in session.context(lane.agent_id)] for lane in session.lanes()} == contexts
    assert session.meta.cost.cost_usd == Decimal(dollars)
    assert {name: session.meta.to_json()[name] for name in then} == then
    with frozen.resume(session_id) as writer:
        writer.append(user(uuid="new"))
    assert [event.uuid for event in session.context()] == [*contexts[None], "new"]
    assert session.verify().ok


def test_totals_and_payloads_are_the_same(frozen):
    session, report = frozen.session("Every type:1"), frozen.costs("tag:customer")

    assert report.total == es.CostTotals(5, 1, 0, 1010, 2000, 300, 400, 68, 20, 1, Decimal("3.268025"))
    assert {row.keys["tag:customer"]: row.cost.requests for row in report.rows} == {"acme": 3, "internal": 1, None: 1}
    assert session.get("call").native == {"raw": b"\xff", "pair": (1, float("inf")), "text": "\ud800"}
    assert (session.get("result").content, session.get("result").audit.duration.seconds) == ({"refunded": "NaN"}, 2)
    assert (session.saved_state("plan").value, session.saved_state("x", "scratch")) == (["refund"], None)
    assert set(frozen.locate(["ticket:7"]).events) == {hit.session_id for hit in frozen.search("schön")} != set()


def test_todays_schema_accepts_its_records(frozen):
    schema = json.loads((FROZEN.parents[1] / "schemas" / "record.schema.json").read_bytes())
    records = [record.fields for session_id in EXPECTED for record in frozen.session(session_id).records()]
    validator = jsonschema.Draft202012Validator(schema)

    assert [each["type"] for each in records if each["type"] in TYPES.split() and not validator.is_valid(each)] == []
