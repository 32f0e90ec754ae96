"""What the first release misread is mended by `reprice` or by the next import, with nothing doubled."""

import shutil
from dataclasses import astuple
from decimal import Decimal

import misread_sessions
import pytest
from claude_code_files import FORK, OTHER, SESSION, Transcript, usage
from helpers import TESTS, stored

import eventsink as es

# Each session's dollars, requests, unpriced requests and lower bounds.
RIGHT = {
    "compaction": ("0.6765", 1, 0, 0),
    "declined": ("1.725", 2, 0, 0),
    "advisor": ("0.0088", 2, 0, 0),
    "twelve-hours": ("0.8", 1, 0, 0),
    "gemini-tier": ("0.567", 1, 0, 0),
    "vertex": ("0.135", 1, 0, 0),
    "openrouter": ("0.0245", 1, 0, 0),
    "gateway": ("0.375", 1, 0, 0),
    "unknown-field": ("0.25", 1, 0, 1),
    "overridden": ("0.0025", 1, 0, 0),
    "corrected": ("0.0025", 1, 0, 0),
    "own-figure": ("1", 1, 0, 0),
    "no-usage": ("0", 1, 1, 1),
    "no-rate": ("1.75", 1, 1, 0),
    "framework": ("0.0025", 1, 0, 0),
    "doubled": ("0.005", 1, 0, 0),
    "langchain": ("1.205", 1, 0, 0),
    "pydantic-ai": ("1.05", 1, 0, 0),
    SESSION: ("2.6515", 4, 0, 0),
    OTHER: ("0.3", 2, 0, 0),
}


@pytest.fixture
def old(root, store):
    shutil.copytree(TESTS / "billing" / "misread", root)
    return store


def bills(store, *names):
    rows = store.costs("session", sessions=names or None).rows
    return {row.keys["session"]: (str(row.cost.cost_usd), *astuple(row.cost)[:3]) for row in rows}


def test_reprice_mends_every_session_once(old):
    before = old.costs().total.cost_usd
    planned = es.reprice(old, dry_run=True)

    report = es.reprice(old)

    assert bills(old) == RIGHT
    assert (report.changes, report.mended) == (planned.changes, 14)
    assert before + report.difference_usd == old.costs().total.cost_usd
    assert es.reprice(old).corrections == 0
    assert all(old.session(name).verify().ok for name in RIGHT)
    assert old.costs(tags={"tenant": "a"}, sessions="declined").total.cost_usd == Decimal("1.725")
    assert [(each.model, each.cause) for each in old.costs().unpriced] == [
        ("gpt-4o", "no_usage"),
        ("gpt-5.3-codex", "rate"),
    ]
    assert "num_sources_used" in stored(old, "unknown-field")[-1]["reason"]


def test_a_mended_price_outlives_the_raw_usage(old):
    es.reprice(old)
    for name in RIGHT:
        old.delete(name, keep_usage=True)

    assert es.reprice(old).corrections == 0
    assert bills(old) == RIGHT


def test_a_part_that_is_added_late_keeps_its_responses_tenant(old, emit):
    emit("declined", es.SessionUpdated(tags={"tenant": "b"}, from_now_on=True))

    es.reprice(old, "declined")

    assert [row.keys for row in old.costs("tag:tenant", sessions="declined").rows] == [{"tag:tenant": "a"}]


def test_an_old_partly_priced_response_gets_the_form_of_a_new_one(old, emit):
    emit("new", *misread_sessions.events()["no-rate"])
    es.reprice(old)

    def form(name):
        usage, correction = stored(old, name)[-2:]
        return usage["price_note"], [correction[field] for field in ("uuid", "cost_usd", "rates", "priced_by")][:3]

    assert form("no-rate") == form("new")


@pytest.mark.parametrize("order", ["import", "reprice import", "import reprice"])
def test_an_import_gives_an_old_archive_the_same_bill(old, order):
    paths = misread_sessions.transcripts()
    for action in [*order.split(), "import"]:
        es.import_sessions(old, paths) if action == "import" else es.reprice(old, [SESSION, OTHER])

    assert bills(old, SESSION, OTHER) == {name: RIGHT[name] for name in (SESSION, OTHER)}


@pytest.mark.parametrize("usage_only", [False, True])
def test_a_new_import_needs_no_mending(store, usage_only):
    es.import_sessions(store, misread_sessions.transcripts(), usage_only=usage_only)

    assert bills(store) == {name: RIGHT[name] for name in (SESSION, OTHER)}
    assert es.reprice(store).corrections == 0


def test_new_records_need_no_mending(store, emit):
    for name, events in misread_sessions.events().items():
        emit(name, *events)

    assert bills(store) == {name: RIGHT[name] for name in misread_sessions.events()}
    assert es.reprice(store).corrections == 0


def test_a_response_that_is_sent_again_after_an_upgrade_is_the_same_response(old, emit):
    before = bills(old)
    for name, events in misread_sessions.events().items():
        emit(name, events[0])

    assert bills(old) == before
    with pytest.raises(es.UuidConflictError):
        emit("gateway", misread_sessions.events()["gateway"][0].replace(output_tokens=5))


def test_what_a_message_kept_is_not_applied_to_a_failed_attempt(store, emit):
    kept = {"usage": {"input_tokens": 1000, "output_tokens": 0}, "provider_details": {"cost": 0.5}}
    reply = es.Message(role="assistant", content="x", native={"envelope": kept}, native_format="pydantic-ai")
    emit("s", reply, *(es.Usage(model="gpt-4o", message_uuid=reply.uuid, input_tokens=n) for n in (2000, 1000)))

    es.reprice(store)

    assert bills(store) == {"s": ("0.505", 2, 0, 0)}


def unlisted(cost_state=None, session=OTHER, **counted):
    transcript = Transcript(session)
    transcript.user("hi")
    transcript.reply(f"{session}-1", "one", usage(10, 100), model="claude-next")
    transcript.reply(f"{session}-2", "two", usage(20, 200), model="claude-next")
    figures = {"claude-next[1m]": {"inputTokens": 300, "outputTokens": 30, "costUSD": 0.3} | counted}
    transcript.note("cost-state", modelUsage=figures, **cost_state or {})
    return transcript


def test_the_programs_own_figure_grows_with_its_session_and_yields_to_a_table(store):
    transcript = unlisted()
    es.import_sessions(store, transcript.write())
    transcript.reply("m3", "three", usage(1, 1), model="claude-next")
    es.import_sessions(store, transcript.write())
    assert bills(store) == {OTHER: ("0.3", 3, 1, 0)}
    transcript.note("cost-state", modelUsage={"claude-next": {"inputTokens": 301, "outputTokens": 31, "costUSD": 1}})
    es.import_sessions(store, transcript.write())

    responses = store.session(OTHER).explain_cost().responses
    assert [(str(each.cost.cost_usd), each.priced_by) for each in responses] == [
        (n, "program") for n in ("0.1", "0.2", "0.7")
    ]
    (store.root / "prices.toml").write_text("[models.claude-next]\ninput = 1000\noutput = 0")
    es.reprice(store)
    assert bills(store) == {OTHER: ("0.301", 3, 0, 0)}


@pytest.mark.parametrize(
    "transcript", [unlisted({"hasUnknownModelCost": True}), unlisted(inputTokens=200), unlisted(costUSD=0)]
)
def test_a_figure_that_is_guessed_or_short_prices_nothing(store, transcript):
    es.import_sessions(store, transcript.write())
    es.reprice(store)

    assert bills(store) == {OTHER: ("0", 2, 2, 0)}


def test_a_fork_is_not_charged_its_parents_share_of_the_figure(store):
    parent, fork = unlisted(), Transcript(FORK, start=100)
    fork.note("queue-operation", timestamp="2026-03-01T09:01:00.000Z")
    fork.copy(parent, sessionId=FORK)
    fork.reply("m3", "three", usage(1, 1), model="claude-next")
    fork.note("cost-state", modelUsage={"claude-next": {"inputTokens": 301, "outputTokens": 31, "costUSD": 0.4}})

    es.import_sessions(store, [parent.write(), fork.write()])

    assert bills(store) == {OTHER: ("0.3", 2, 0, 0), FORK: ("0", 1, 1, 0)}


def test_a_lines_own_figure_is_used_only_without_a_table(store):
    transcript = Transcript()
    transcript.user("hi")
    for model in ("claude-next", "claude-sonnet-4-6", "someone-elses"):
        transcript.reply(model, "one", model=model, costUSD=0.5)

    es.import_sessions(store, transcript.write())

    assert bills(store) == {SESSION: ("0.50045", 3, 1, 0)}
