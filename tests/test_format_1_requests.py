"""`format-1-requests/` was written by the release that added requests, packing and PostgreSQL. Never change it.

`root/` and `dump.sql` hold the same sessions, and every release must read both like this.
"""

import asyncio
import json
import shutil
import subprocess
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest
from chats import GoogleADK, Strands, said, weather
from helpers import PROJECT, user
from postgres_server import postgres_program

import eventsink as es
from eventsink.postgres.schema import MIGRATIONS

FROZEN = Path(__file__).parent / "format-1-requests"
SESSIONS = {  # the program, the number of messages and the cost, which does not yet count a lost request
    "requests": ("loop", 4, "0.0095"),
    "killed": (None, 1, "0"),
    "fields": (None, 2, "0.509"),
    "packed": (None, 6, "0.0105"),
    "masked": (None, 1, "0.0035"),
    "bill-only": (None, 0, "0.0035"),
    "again": (None, 1, "0"),
    "strands": ("strands", 8, "0.0014"),
    "strands-paused": ("strands", 2, "0.00035"),
    "google-adk": ("google-adk", 8, "0.00022"),
    "google-adk-paused": ("google-adk", 2, "0.000055"),
    "adk-state-user-0ea8e495f74a1bef7d0165c53a422e19": ("google-adk", 0, "0"),
    "adk-state-app-6a4cae6f8c03410cffa28cdf10c268b2": ("google-adk", 0, "0"),
}
TOOLS = [{"name": "refund", "description": "Pays an order back."}, {"name": "lookup"}]


@pytest.fixture
def restored(postgres):
    """This is the URL of the dump, restored. Its transaction ids are far ahead of this server's."""
    command = [postgres_program("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--single-transaction"]
    url = postgres.url("eventsink")
    done = subprocess.run([*command, "--file", FROZEN / "dump.sql", url.partition("?")[0]], capture_output=True)
    assert done.returncode == 0, done.stderr
    yield url
    postgres.sql("DROP SCHEMA eventsink CASCADE")


@pytest.fixture(params=["root", "root without snapshots", "dump"])
def source(request):
    return request.param


@pytest.fixture
def frozen(request, source, tmp_path):
    ignored = shutil.ignore_patterns("meta.json") if source == "root without snapshots" else None
    if source == "dump":
        root = request.getfixturevalue("restored")
    else:
        root = shutil.copytree(FROZEN / "root", tmp_path / "frozen", ignore=ignored)
    with es.EventStore(root) as store:
        yield store


def assert_holds(event, **values):
    assert {name: getattr(event, name) for name in values} == values


def test_it_verifies_against_its_seals_and_takes_new_events(frozen, source):
    seals = es.read_seals(FROZEN / ("dump-seals.jsonl" if source == "dump" else "root-seals.jsonl"))
    listed = {meta.id: (meta.program, meta.message_count, meta.cost.cost_usd) for meta in frozen.sessions()}
    assert listed == {name: (program, count, Decimal(usd)) for name, (program, count, usd) in SESSIONS.items()}

    for session_id in SESSIONS:
        with frozen.resume(session_id) as writer:
            writer.append(user("A postscript.", uuid="new"))
        assert frozen.session(session_id).context()[-1].uuid == "new"

    verified = {each.session_id: each.ok and each.sealed_records > 0 for each in frozen.verify(seals)}
    assert verified == dict.fromkeys(SESSIONS, True)
    assert {hit.session_id for hit in frozen.search("postscript")} == set(SESSIONS)


def test_reports_and_searches_are_the_same(frozen):
    report = frozen.costs("tag:tenant")

    assert report.total == es.CostTotals(23, 1, 2, 15000, 0, 0, 0, 1303, 0, 0, Decimal("0.543055"))
    by_tenant = {row.keys["tag:tenant"]: row.cost.cost_usd for row in report.rows}
    assert by_tenant == {"acme": Decimal("0.007"), "globex": Decimal("0.006"), None: Decimal("0.530055")}
    assert [hit.session_id for hit in frozen.search("schön")] == ["packed"] * 3
    assert [hit.session_id for hit in frozen.search("unfortunately")] == ["requests"]
    assert [each.text for each in frozen.session("packed").context(last=2)] == ["Wie schön ist Tag 3?", "Sehr."]


def test_requests_come_back_whole(frozen):
    session = frozen.session("requests")
    answered, detailed, long, broken, *_ = exchanges = session.requests()

    assert [each.finished.status for each in exchanges] == ["ok", "ok", "refused", "error", "interrupted", "lost"]
    assert_holds(answered.request, model="gpt-4o", provider="openai", tags={"feature": "refunds"})
    assert_holds(answered.request, instructions="Be brief.", settings={"temperature": 0}, tools=TOOLS)
    assert_holds(detailed.request, instructions="Be thorough.", settings={"temperature": 1}, tools=TOOLS[:1])
    assert [[each.uuid for each in part] for part in (answered.replies, answered.usage)] == [["a1"], ["u1"]]
    assert [each.uuid for each in detailed.messages] == ["q1", "a1", "q2"]
    assert [each.text for each in long.messages] == ["Refund order 7.", *(f"note {n}" for n in range(17)), "That too."]
    assert_holds(broken.finished, error="ReadError: cut off", text="Unfortunately")
    assert_holds(session.events()[-1], status="failed", error="ReadError: cut off")
    kinds = {event.kind for event in session if isinstance(event, es.RequestPart)}
    assert kinds == {"settings", "instructions", "tool", "tools", "message", "context"}
    assert_holds(frozen.session("killed").events()[-1], request_uuid="open", text="Roses are", usage_uuid="msg-1")
    assert frozen.costs(sessions=["killed"]).total.cost_usd == Decimal("0.00503")


def test_the_fields_that_older_types_gained_come_back(frozen):
    get = frozen.session("fields").get

    assert_holds(get("call").tool_calls[0], masked=["password"])
    assert_holds(get("listed"), priced_as="openai/gpt-4o")
    assert_holds(get("platform"), platform="bedrock", is_sum=True)
    assert_holds(get("platform"), compactions=[{"input_tokens": 400, "output_tokens": 40}])
    assert_holds(get("fallback"), fallback_usd=Decimal("0.5"), cost_usd=Decimal("0.5"))
    assert_holds(get("correction"), priced_as="openai/gpt-4o", price_note="The tier has no rate.", is_sum=True)
    assert_holds(get("correction"), tier="flex", region="eu", platform="azure", compactions=[{"input_tokens": 10}])
    assert_holds(get("total"), knows_prices=True)
    assert_holds(get("plan"), value=["refund"], internal=True, rewinds=True)
    assert_holds(get("dropped"), key="draft", internal=True)


def test_each_kind_of_deletion_is_remembered(frozen):
    masked, bill_only, again = map(frozen.session, ("masked", "bill-only", "again"))
    backend = frozen.internals.backend
    tombstones = {key: json.loads(line) for key, (line,) in backend.tombstones().items()}

    assert {key: (each["kept_usage"], each.get("masked")) for key, each in tombstones.items()} == {
        "masked": (True, True),
        "bill-only": (True, None),
        "again": (False, None),
        "~20e22764a307d7a1debb6d383589b784": (False, None),
    }
    assert [each.text for each in masked.context()] == ["My key is [REDACTED]"]
    assert_holds(masked.events()[0], masked_from=[tombstones["masked"]["log_id"]])
    assert_holds(bill_only.events()[0], dropped_tags=["email"], tags={"tenant": "acme"})
    assert_holds(again.events()[0], follows=[tombstones["again"]["log_id"]])
    with es.SessionPersistenceSink(frozen, strict=True) as sink:
        sink.bus.emit("someone@example.com", user())
    hidden = tombstones["~20e22764a307d7a1debb6d383589b784"]
    assert_holds(frozen.session("someone@example.com").events()[0], follows=[hidden["log_id"]])


@pytest.mark.parametrize(("api", "dollars"), [(GoogleADK, "0.00033"), (Strands, "0.0021")])
def test_a_runtime_reads_its_session_back_and_carries_on(frozen, api, dollars):
    chat = api(frozen)
    assert chat.history() == said(1, 2)

    chat.turn(3)

    assert chat.history() == said(1, 2, 3)
    assert_holds(frozen.session(api.id).meta.cost, requests=6, cost_usd=Decimal(dollars))


def test_adk_resumes_its_approval_with_the_state_of_its_user_and_app(frozen):
    from eventsink.runtimes.google_adk import confirmation, pending_confirmations

    chat = GoogleADK(frozen, "google-adk-paused", asks_first=True)
    assert chat.session().state == {"user:day": 2, "app:day": 2}

    chat.send(confirmation(dict.fromkeys(pending_confirmations(chat.session()), True)), "answer 1")

    assert chat.history() == said(1)


def test_strands_resumes_its_approval(frozen):
    from strands.hooks import BeforeToolCallEvent

    def ask_first(event: BeforeToolCallEvent):
        assert event.interrupt("approval") == "yes"

    chat = Strands(frozen, "strands-paused", [ask_first])
    (waiting,) = chat.manager.pending_interrupts()
    chat.agent.model.replies = ["answer 1"]

    chat.agent([{"interruptResponse": {"interruptId": waiting.id, "response": "yes"}}])

    assert (waiting.reason, chat.history()) == ({"day": 1}, said(1))


def test_the_dump_is_migrated_and_its_views_answer(restored, postgres):
    with es.EventStore(restored) as store:
        store.costs()

    assert postgres.sql("SELECT version FROM eventsink.schema_version") == [(len(MIGRATIONS),)]
    assert postgres.sql("SELECT sum(cost_usd) FROM eventsink.responses_view") == [(Decimal("0.543055"),)]
    assert postgres.sql("SELECT count(*) FROM eventsink.sessions_view WHERE is_current") == [(13,)]
    outcomes = postgres.sql("SELECT outcome, count(*) FROM eventsink.tool_calls_view GROUP BY 1 ORDER BY 1")
    assert outcomes == [("awaiting_approval", 2), ("ok", 5)]


@pytest.mark.parametrize("source", ["root"])
def test_its_snapshots_and_records_fit_todays_code_and_schema(frozen):
    validator = jsonschema.Draft202012Validator(json.loads((PROJECT / "schemas" / "record.schema.json").read_bytes()))

    for session in map(frozen.session, SESSIONS):
        then = json.loads((session.session_dir / "meta.json").read_bytes())
        (session.session_dir / "meta.json").unlink()
        assert {name: session.meta.to_json()[name] for name in then} == then
        assert [each.fields["seq"] for each in session.records() if not validator.is_valid(each.fields)] == []


def test_a_fixture_still_reruns():
    from strands import Agent, tool
    from strands_script import ScriptedStrandsModel

    from eventsink.runtimes.strands import rerun

    agent = Agent(ScriptedStrandsModel(), tools=[tool(weather)], callback_handler=None)
    result = asyncio.run(rerun(agent, FROZEN / "fixture.jsonl", tools="live"))

    assert result.differences == []
    assert [each.text for each in result.session.context() if each.text] == said(1, 2)
