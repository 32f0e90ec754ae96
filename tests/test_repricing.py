import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from helpers import log_path, stored, user

import eventsink as es
from eventsink import repricing

HALF_PRICE = '[models."gpt-4o"]\ninput = 1.25\noutput = 5\n'
MINE = "[models.mine]\ninput = 1\noutput = 10\n"


def usage(model="gpt-4o", day=1, **fields):
    moment = datetime(2026, 6, day, 23, tzinfo=UTC)
    return es.Usage(model=model, ts=moment, **{"input_tokens": 1000, "output_tokens": 100} | fields)


def set_prices(store, text):
    store.root.mkdir(exist_ok=True)
    (store.root / "prices.toml").write_text(text)


def cost(store, session_id="s"):
    return str(store.session(session_id).meta.cost.cost_usd)


def test_a_new_price_is_appended_once_and_can_be_undone(store, emit):
    emit("s", user(), usage(tags={"team": "a"}), usage("gpt-4o-mini"))
    before, was = log_path(store).read_bytes(), store.session("s").meta
    set_prices(store, HALF_PRICE)

    report = es.reprice(store)

    correction, now = stored(store)[-1], store.session("s").meta
    assert (report.corrections, report.difference_usd, report.unchanged) == (1, Decimal("-0.00175"), 1)
    assert log_path(store).read_bytes().startswith(before)
    assert (correction["cost_usd"], correction["priced_by"], correction["ts"][:10]) == (
        "-0.00175",
        "prices.toml",
        "2026-06-01",
    )
    assert (now.status, now.updated_at, now.cost.requests) == (was.status, was.updated_at, 2)
    assert store.costs(tags={"team": "a"}).total.cost_usd == Decimal("0.00175")
    assert store.session("s").explain_cost().responses[0].rates == {"input": Decimal("1.25"), "output": 5}
    assert es.reprice(store).corrections == 0

    set_prices(store, "")
    es.reprice(store)
    assert store.session("s").meta.cost == was.cost
    assert store.session("s").verify().ok


def test_an_older_list_price_is_brought_up_to_date(store, emit):
    emit("s", usage(cost_usd="0.0065", priced_by="genai-prices 0.0.1", rates={"input": "5", "output": "15"}))
    emit("s", usage(cost_usd="0.0035", priced_by="genai-prices 0.0.1", rates={"input": "2.5", "output": "10"}))

    assert (es.reprice(store).corrections, cost(store)) == (1, "0.007")


def test_an_unpriced_response_gets_a_price_for_its_corrected_counts(store, emit):
    emit("s", usage("mine", uuid="u"), es.UsageCorrection(usage_uuid="u", output_tokens=100), usage("gratis"))
    set_prices(store, MINE + "[models.gratis]\ninput = 0\noutput = 0\n")

    assert [change.newly_priced for change in es.reprice(store).changes] == [1, 1]
    assert (cost(store), store.costs().complete) == ("0.003", True)
    assert es.reprice(store).corrections == 0


def test_reported_costs_and_voided_responses_stay(store, emit):
    emit("s", usage(cost_usd="9"), usage(cost_usd="0"), usage(cost_usd="2", priced_by="gateway"))
    emit("s", usage(uuid="refunded"), es.UsageCorrection(usage_uuid="refunded", cost_usd="-0.001"))
    emit("s", usage("mine", uuid="own"), es.UsageCorrection(usage_uuid="own", cost_usd="0", unpriced_requests=-1))
    emit("s", usage(uuid="void"))
    emit("s", es.UsageCorrection(usage_uuid="void", requests=-1, input_tokens=-1000, output_tokens=-100))
    set_prices(store, HALF_PRICE + MINE)

    report = es.reprice(store)

    assert (report.corrections, report.reported, report.voided, cost(store)) == (0, 5, 1, "11.0025")


def test_a_price_that_nothing_replaces_is_kept_and_named(store, emit, cli):
    set_prices(store, MINE)
    emit("s", usage("mine"), usage("other"))
    set_prices(store, "")

    shown = cli("reprice").stdout

    assert "Kept the old price of 1 response of mine: the model is in neither" in shown
    assert "Still no price for 1 response of other" in shown
    assert cost(store) == "0.002"


def test_a_name_that_holds_its_provider_is_found_again(store, emit):
    emit("s", usage("openai/gpt-4o"))

    report = es.reprice(store)

    assert (report.unchanged, report.missing_prices) == (1, [])


def test_an_inherited_response_is_repriced_outside_the_total(store, emit):
    emit("s", usage(inherited=True))
    set_prices(store, HALF_PRICE)

    report = es.reprice(store)

    assert (report.corrections, report.difference_usd, cost(store)) == (1, 0, "0")
    assert store.session("s").explain_cost().inherited.cost_usd == Decimal("0.00175")


@pytest.mark.parametrize(
    ("filters", "corrections"),
    [
        ({"sessions": "other"}, 1),
        ({"models": "MINE"}, 1),
        ({"models": ["gpt-*"]}, 3),
        ({"since": "2026-06-02"}, 2),
        ({"until": "2026-06-02"}, 3),
        ({"until": "2026-06-02", "tz": "Asia/Tokyo"}, 2),
    ],
)
def test_filters_choose_responses(store, emit, filters, corrections):
    emit("s", usage(day=1), usage(day=2), usage("mine", day=3))
    emit("other", usage())
    set_prices(store, HALF_PRICE + MINE)

    assert es.reprice(store, **filters).corrections == corrections
    assert es.reprice(store).corrections == 4 - corrections


def test_a_dry_run_reports_the_same_and_writes_nothing(store, emit, cli):
    emit("s", usage(), usage("mine"))
    set_prices(store, HALF_PRICE + MINE)
    before = log_path(store).read_bytes()

    assert "Would append 2 corrections to 1 session. The total would change by +$0.00025" in (
        cli("reprice", "--dry-run").stdout
    )
    planned = json.loads(cli("reprice", "s", "--dry-run", "--json").stdout)
    assert log_path(store).read_bytes() == before

    assert json.loads(cli("reprice", "--json").stdout) == planned | {"dry_run": False}  # the sink hands it over
    emit("s", usage())
    assert cost(store) == "0.0055"


def test_a_broken_price_file_is_refused(store, emit, cli):
    emit("s", usage())
    set_prices(store, '[models."gpt-4o"]\ninptu = 1\n')

    assert cli("reprice", status=1).stderr.count("unknown key models.gpt-4o.inptu") == 1
    assert len(stored(store)) == 2


def test_wrong_arguments_are_refused(store):
    with pytest.raises(es.SessionNotFoundError):
        es.reprice(store, "nobody")
    with pytest.raises(es.InvalidArgumentError, match="Swap"):
        es.reprice(store, since="2026-06-02", until="2026-06-01")


def test_it_goes_on_past_a_locked_and_a_damaged_session(store, sink, emit, cli):
    for name in ("damaged", "locked", "sound"):
        emit(name, usage())
    sink.close()
    log = log_path(store, "damaged")
    log.write_bytes(log.read_bytes().replace(b"gpt-4o", b"gpt-5o"))
    set_prices(store, HALF_PRICE)

    with store.resume("locked"):
        done = cli("reprice", "--json", status=1)

    assert json.loads(done.stdout)["skipped_sessions"] == ["damaged", "locked"]
    assert "is being written by process" in done.stderr
    assert (cost(store, "locked"), cost(store, "sound")) == ("0.0035", "0.00175")


def test_a_crashed_session_still_shows_as_one(store, spawn):
    code = "w = SessionWriter.create('.', 'g', 'gpt-4o', 'openai', root=root, session_id='s')"
    spawn(f"{code}\nw.write(Usage(input_tokens=1000))\nos._exit(1)").wait()
    set_prices(store, HALF_PRICE)

    assert es.reprice(store).corrections == 1
    assert store.session("s").liveness() == "crashed"


@pytest.mark.parametrize("meanwhile", [es.reprice, lambda store: store.delete("s")])
def test_what_happens_between_plan_and_write_is_respected(store, emit, meanwhile):
    emit("s", usage())
    set_prices(store, HALF_PRICE)

    def overtaken(folder, **options):
        monkeypatch.undo()
        meanwhile(store)
        return repricing.open_engine(folder, **options)

    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(repricing, "open_engine", overtaken)
    report = es.reprice(store)

    assert (report.corrections, report.skipped_sessions) == (0, [])
    assert "s" not in store or cost(store) == "0.00175"
