import csv
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from helpers import SAMPLES, log_path, meta_file, needs_samples, stored, user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.testing import MemoryFileSystem

NOON = datetime(2026, 6, 1, 12, tzinfo=UTC)


def usage(uuid, model="gpt-4o", **fields):
    return es.Usage(uuid=uuid, model=model, **{"ts": NOON, "input_tokens": 1000, "output_tokens": 100} | fields)


@pytest.fixture
def bill(store, sink, emit):
    emit("s", user(), usage("plain", agent="planner", agent_id="a1", request_id="req-1", cache_read_tokens=2000))
    emit("s", usage("grown"), es.UsageCorrection(usage_uuid="grown", output_tokens=50, reason="final count"))
    emit("s", usage("unknown", "=mystery\x1b[2J"), usage("cut", lower_bound=True, note="the stream was cut"))
    emit("s", usage("parent's", inherited=True), usage("told", cost_usd="0.5"), usage("void"))
    emit("s", es.UsageCorrection(usage_uuid="void", requests=-1, input_tokens=-1000, output_tokens=-100))
    sink.flush()


def test_each_response_has_its_record_rates_source_and_marks(store, bill):
    explanation = store.session("s").explain_cost()
    by_uuid = {response.uuid: response for response in explanation.responses}
    plain, grown = by_uuid["plain"], by_uuid["grown"]

    assert [(each.uuid, each.marks, str(each.charged.cost_usd)) for each in explanation.responses] == [
        ("plain", [], "0.006"),
        ("grown", [], "0.004"),
        ("unknown", ["unpriced"], "0"),
        ("cut", ["lower_bound"], "0.0035"),
        ("parent's", ["inherited"], "0"),
        ("told", [], "0.5"),
        ("void", ["voided"], "0"),
    ]
    assert (plain.ts, plain.agent, stored(store)[plain.seq - 1]["uuid"]) == (NOON, "planner", "plain")
    assert plain.rates == {"input": Decimal("2.5"), "cache_read": Decimal("1.25"), "output": 10}
    assert plain.priced_by.startswith("genai-prices ")
    assert by_uuid["told"].priced_by == "reported"
    assert "neither prices.toml nor genai-prices" in by_uuid["unknown"].price_note
    assert (grown.written.output_tokens, grown.cost.output_tokens) == (100, 150)
    assert [(each.reason, each.difference.cost_usd) for each in grown.corrections] == [
        ("final count", Decimal("0.0005"))
    ]
    assert explanation.total.to_json() == meta_file(store)["cost"]
    assert explanation.inherited.cost_usd == Decimal("0.0035")


def test_the_listing_shows_the_sums_the_marks_and_the_caveats(cli, bill):
    shown = cli("cost", "--explain", "last").stdout

    for expected in (
        "#3  2026-06-01 12:00:00Z  gpt-4o  planner [a1]  $0.006 (genai-prices",
        "input 1,000 at $2.5, cache read 2,000 at $1.25, output 100 at $10",
        "record plain, request req-1",
        "+$0.0005, output +50 (final count)",
        "=mystery\\x1b[2J  unpriced",
        "! unpriced: the model is in neither",
        "! lower bound",
        "note: the stream was cut",
        "! inherited",
        "! voided",
        "Total: $0.5135 for 5 requests",
        "Inherited, outside the total: $0.0035 for 1 request",
        "1 request without a price",
    ):
        assert expected in shown


def test_json_and_csv_add_up_to_the_meta(store, cli, bill):
    report = json.loads(cli("cost", "--explain", "s", "--json").stdout)
    done = cli("cost", "--explain", "s", "--csv")
    rows = {row["uuid"]: row for row in csv.DictReader(done.stdout.splitlines())}

    assert report["total"] == meta_file(store)["cost"]
    assert (report["complete"], report["responses"][0]["rates"]["input"]) == (False, "2.5")
    assert any("without a price" in caveat for caveat in report["caveats"])
    assert sum(Decimal(row["charged_usd"] or 0) for row in rows.values()) == Decimal(report["total"]["cost_usd"])
    assert (rows["unknown"]["model"][:2], rows["unknown"]["cost_usd"]) == ("'=", "")
    assert (rows["parent's"]["cost_usd"], rows["plain"]["cache_read_rate"]) == ("0.0035", "1.25")
    assert "without a price" in done.stderr


def test_a_session_without_usage_costs_nothing(cli, emit):
    emit("s", user())

    assert cli("cost", "--explain", "s").stdout.startswith("Total: $0 for 0 requests")


def test_rates_that_a_sender_made_up_do_not_stop_it(store, emit):
    emit("s", usage("u", cost_usd="1", rates={"input": "list less 10%", "output": "3", "cache_read": "1e999999"}))

    assert store.session("s").explain_cost().responses[0].rates == {"output": 3}


def test_damage_is_refused_and_after_a_repair_the_sum_still_holds(store, sink, emit):
    emit("s", usage("lost"))
    emit("s", es.UsageCorrection(usage_uuid="lost", output_tokens=50))
    sink.close()
    log_path(store).write_bytes(log_path(store).read_bytes().replace(b'"input_tokens":1000', b'"input_tokens":9000'))
    with pytest.raises(es.DamagedLogError):
        store.session("s").explain_cost()

    store.repair("s")
    explanation = store.session("s").explain_cost()
    assert [response.marks for response in explanation.responses] == [["usage_lost"]]
    assert explanation.total == store.session("s").meta.cost

    with store.resume("s") as writer:
        writer.write(usage("lost"))
    assert store.session("s").explain_cost().total.cost_usd == Decimal("0.004")


def test_a_log_that_has_lost_its_end_is_refused(store, sink, emit):
    emit("s", usage("a"))
    emit("s", usage("b"))
    sink.close()
    log_path(store).write_bytes(b"".join(log_path(store).read_bytes().splitlines(keepends=True)[:-1]))

    with pytest.raises(es.DamagedLogError, match="ends after record 2"):
        store.session("s").explain_cost()


MAYBE = st.sampled_from([None, True, False])


@given(st.lists(st.tuples(st.sampled_from(["gpt-4o", "x"]), MAYBE, st.lists(st.tuples(st.integers(-9, 9), MAYBE)))))
def test_the_responses_add_up_to_the_meta(responses):
    store, total = es.EventStore("/runs", fs=MemoryFileSystem()), es.CostTotals()
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", user())
        for number, (model, inherited, changes) in enumerate(responses):
            corrections = [es.UsageCorrection(usage_uuid=str(number), output_tokens=n, inherited=i) for n, i in changes]
            sink.bus.emit("s", usage(str(number), model, inherited=inherited), *corrections)
    explanation = store.session("s").explain_cost()
    for response in explanation.responses:
        total.add(response.charged)

    assert total == explanation.total == store.session("s").meta.cost


@needs_samples
def test_every_sample_session_adds_up_and_needs_no_repricing(store):
    es.import_sessions(store, [SAMPLES / "claude-code", SAMPLES / "codex"])
    costs = {meta.id: meta.cost for meta in store.sessions()}

    assert len(costs) > 30
    assert {name: store.session(name).explain_cost().total for name in costs} == costs
    assert es.reprice(store).changes == []
