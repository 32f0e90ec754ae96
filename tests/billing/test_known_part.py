"""A response that lacks one rate keeps the price of the rest, whatever happens to it afterwards."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from claude_code_files import FORK, SESSION, Transcript, usage
from helpers import stored, user

import eventsink as es

WHEN = datetime(2026, 12, 1, 12, tzinfo=UTC)
SEARCHED = es.Usage(uuid="u", ts=WHEN, model="gpt-5.3-codex", input_tokens=1_000_000, web_searches=2)
ONE_RATE = '[models."gpt-5.3-codex"]\nweb_search = 10\n'


def bill(store, session_id="s"):
    cost = store.session(session_id).meta.cost
    assert cost == store.costs(sessions=session_id).total == store.session(session_id).explain_cost().total
    return str(cost.cost_usd), cost.unpriced_requests


def test_the_known_dollars_follow_in_the_same_batch_and_the_report_stays_incomplete(store, emit, cli):
    emit("s", SEARCHED)

    _, response, known = stored(store)
    assert (response["more"], "cost_usd" in response, "more" in known) == (True, False, False)
    assert (known["uuid"], known["rates"]) == ("u:known1", {"input": "1.75", "output": "14"})
    assert bill(store) == ("1.75", 1)
    assert [store.costs().against_budget(limit) for limit in (1, 2)] == ["over", "undecided"]
    shown = cli("cost", "--explain", "s").stdout
    assert "$1.75+ (genai-prices" in shown
    assert "priced in part: there is no web_search rate" in shown
    assert 'Add web_search to prices.toml under [models."gpt-5.3-codex"]' in shown


def test_resends_copies_and_forks_count_it_once(store, emit, tmp_path):
    emit("s", user(), SEARCHED, SEARCHED)
    emit("s", SEARCHED)
    events = store.session("s").events()[1:]
    emit("s", *events)
    emit("together", *events)
    emit("bare", SEARCHED, events[-1])
    for event in events:
        emit("apart", event)
    store.fork("s", new_id="fork")
    other = es.EventStore(tmp_path / "other")
    for _ in range(2):
        es.import_sessions(other, store.root, usage_only=True)

    assert {bill(each, name) for name in ("s", "together", "bare", "apart") for each in (store, other)} == {("1.75", 1)}
    assert bill(store, "fork") == ("0", 0)
    assert store.session("fork").explain_cost().inherited.cost_usd == Decimal("1.75")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{"output_tokens": 1_000_000}], ("15.75", 1)),
        ([{"cost_usd": 3, "unpriced_requests": -1}], ("3", 0)),
        ([{"output_tokens": 1000}, {"cost_usd": 3, "unpriced_requests": -1}, {"output_tokens": 5}], ("3", 0)),
        ([{"cost_usd": "0.02"}], ("1.77", 1)),
        ([{"requests": -1, "unpriced_requests": -1, "input_tokens": -1_000_000, "web_searches": -2}], ("0", 0)),
    ],
)
def test_a_senders_correction_means_what_it_always_did(store, emit, changes, expected):
    corrections = [es.UsageCorrection(usage_uuid="u", **fields) for fields in changes]
    emit("s", SEARCHED, *corrections)
    emit("s", *corrections)
    emit("copy", *store.session("s").events()[1:])

    assert bill(store) == bill(store, "copy") == expected
    assert es.reprice(store).corrections == 0


def test_one_added_rate_completes_the_list_prices(store, emit):
    emit("s", SEARCHED)
    assert es.reprice(store).corrections == 0
    (store.root / "prices.toml").write_text(ONE_RATE)
    assert [each.cause for each in store.costs().unpriced] == ["priced_now"]
    emit("later", SEARCHED)

    (change,) = es.reprice(store).changes

    assert (change.newly_priced, change.difference_usd) == (1, Decimal("0.02"))
    assert bill(store) == bill(store, "later") == ("1.77", 0)
    assert (store.costs().complete, store.costs().unpriced) == (True, [])
    (store.root / "prices.toml").unlink()
    assert [gap.kept_old_price for gap in es.reprice(store).missing_prices] == [True]
    assert bill(store) == ("1.77", 0)


def test_a_new_price_for_the_known_part_is_replaced_whole_by_a_senders(store, emit):
    emit("s", SEARCHED)
    (store.root / "prices.toml").write_text('[models."gpt-5.3-codex"]\ninput = 1\n')
    es.reprice(store)
    assert bill(store) == ("1", 1)

    emit("s", es.UsageCorrection(usage_uuid="u", cost_usd=3, unpriced_requests=-1))

    assert bill(store) == ("3", 0)


def test_a_budget_counts_the_known_part_before_and_after_it_is_stored(store):
    bus = es.EventBus()
    with es.Budget(store, bus, 2) as budget:
        bus.emit("s", SEARCHED)
        heard = budget.status("s")
        with es.SessionPersistenceSink(store, bus):
            bus.emit("s", SEARCHED)
        written = budget.status("s")

    assert [(each.cost.cost_usd, each.verdict) for each in (heard, written)] == [(Decimal("1.75"), "undecided")] * 2


def test_imports_correct_and_move_a_partly_priced_response_without_doubling(store):
    store.root.mkdir()
    (store.root / "prices.toml").write_text("[models.mine]\ninput = 1000\noutput = 1000\n")
    parent, copy = Transcript(), Transcript(FORK, start=100)
    parent.user("hi")
    parent.reply("m", "one", usage(1, 99, cache_read_input_tokens=5), stop=None, model="mine")
    parent.user("more")
    parent.reply("m", "two", usage(101, 99, cache_read_input_tokens=5), model="mine")
    copy.copy(parent, sessionId=FORK)
    copy.user("on")

    for paths in (copy.write(), parent.write(), [parent.write(), copy.write()]):
        es.import_sessions(store, paths)

    assert (bill(store, SESSION), bill(store, FORK)) == (("0.2", 1), ("0", 0))
