"""These sessions are built so that the answer is known: a token is four bytes, and the rates are round."""

import csv
import json
import random
import shlex
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from helpers import log_path

from eventsink import (
    CompactionBoundary,
    ContextSet,
    Message,
    ModelRequest,
    RequestFinished,
    SessionStarted,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    UsageCorrection,
    cost_drivers,
    new_uuid,
)

RATES = "input = 10\ncache_read = 1\ncache_write = 12\ncache_write_1h = 20\noutput = 100\nweb_search = 10\n"


@pytest.fixture(autouse=True)
def prices(isolated_home, tmp_path, monkeypatch):
    (path := tmp_path / "rates.toml").write_text(f'[models."m*"]\n{RATES}')
    monkeypatch.setenv("EVENTSINK_PRICES", str(path))


def words(tokens, letter="x"):
    return letter * 4 * tokens


def call(name, tokens, letter="x"):
    return ToolCall(id=new_uuid(), name=name, arguments=letter * (4 * tokens - len(name)))


def tool(name, tokens):
    return {"name": name, "description": "x" * (4 * tokens - len(name) - len('{"name":"","description":""}'))}


class Chat:
    def __init__(self, emit, session="chat"):
        self.emit, self.session, self.now = emit, session, datetime(2026, 3, 1, 23, 59, 50, tzinfo=UTC)

    def add(self, kind, **fields):
        self.now += timedelta(seconds=1)
        self.emit(self.session, event := kind(ts=self.now, **fields))
        return event

    def ask(self, tokens=100, **fields):
        return self.add(Message, **{"role": "user", "content": words(tokens)} | fields)

    def reply(self, *blocks, sent=None, model="m1", **counts):
        """A reply is 10 tokens of text by default. With `sent`, its request is recorded too."""
        request = None if sent is None else self.add(ModelRequest, model=model, **sent).uuid
        message = self.add(Message, role="assistant", content=list(blocks) or words(10))
        counts = {"output_tokens": 10} | counts
        return self.add(Usage, model=model, message_uuid=message.uuid, request_uuid=request, **counts)

    def use(self, name, result_tokens, letter="x", is_error=False, **counts):
        self.reply(block := call(name, 10), **counts)
        self.add(ToolResult, tool_call_id=block.id, content=words(result_tokens, letter), is_error=is_error)


@pytest.fixture
def chat(emit):
    return Chat(emit)


def parts(store, kind=None, **filters):
    """Return each part's measured and apportioned millionths of a dollar, having checked that they add up."""
    report = cost_drivers(store, **filters)
    assert report.costs.total == store.costs(**filters).total
    assert sum(each.cost_usd for each in report.drivers) == report.costs.total.cost_usd
    for driver in report.drivers:
        assert sum(part.cost_usd for part in driver.parts) == driver.cost_usd
    return {
        part.name if kind else (part.kind, part.name): (part.measured_usd * 10**6, part.apportioned_usd * 10**6)
        for driver in report.drivers
        for part in driver.parts
        if kind in (None, part.kind)
    }


def read_a_file(chat):
    chat.ask(100)
    chat.use("Read", 5000, cache_write_tokens=2100)  # 2,000 tokens of instructions are not in the log
    chat.reply(cache_read_tokens=2100, cache_write_tokens=5010)
    chat.ask(100)
    chat.now += timedelta(seconds=10)
    chat.reply(cache_read_tokens=7110, cache_write_tokens=110)


def test_a_result_costs_again_with_each_request_that_carries_it(store, chat):
    read_a_file(chat)
    assert parts(store) == {
        ("tool_results", "Read"): (0, 5000 * (12 + 1)),
        ("unrecorded_input", "instructions, tools or history"): (0, 2000 * (12 + 1 + 1)),
        ("prompts", "user messages"): (0, 100 * (12 + 1 + 1) + 100 * 12),
        ("tool_calls", "Read"): (1000, 10 * (12 + 1)),
        ("replies", "writing them"): (2000, 0),
        ("replies", "sending them again"): (0, 120),
    }


def test_a_filter_counts_what_the_chosen_requests_carried_from_before_it(store, chat):
    read_a_file(chat)
    assert parts(store, "tool_results", since="2026-03-02") == {"Read": (0, 5000)}
    assert cost_drivers(store, since="2026-03-02").drivers[0].sessions[0].turns[0].turn == 1


def test_the_growth_of_the_prompt_corrects_an_estimate(store, chat):
    chat.ask(100)
    chat.use("Read", 990, input_tokens=100)
    chat.reply(input_tokens=1600)
    assert parts(store, "tool_results") == {"Read": (0, 1485 * 10)}


def test_growth_that_no_message_explains_is_not_blamed_on_one(store, chat):
    chat.ask(100)
    chat.use("Read", 10, input_tokens=100)
    chat.reply(input_tokens=10_240)
    assert parts(store, "unrecorded_input") == {"added along the way": (0, 10_000 * 10)}


def test_each_mcp_server_is_a_driver_with_its_tools_as_parts(store, chat):
    chat.ask(100)
    chat.use("mcp__git__log", 1000, input_tokens=100)
    chat.use("mcp__git__diff", 2000, input_tokens=1110)
    chat.use("mcp__my_db__query", 500, input_tokens=3120)
    chat.reply(input_tokens=3630)
    found = [each for each in cost_drivers(store).drivers if each.kind == "tool_results"]
    assert [(each.mcp_server, each.cost_usd * 10**6, len(each.parts)) for each in found] == [
        ("git", 70_000, 2),
        ("my_db", 5000, 1),
    ]


def test_recorded_instructions_and_definitions(store, chat):
    sent = {"instructions": words(1000), "tools": [tool("grep", 300), tool("mcp__git__log", 600)]}
    for tokens in (2000, 2110):
        chat.ask(100)
        chat.reply(sent=sent, input_tokens=tokens)
    assert parts(store, "instructions") == {"system prompt": (0, 20_000)}
    assert parts(store, "tool_definitions") == {"grep": (0, 6000), "mcp__git__log": (0, 12_000)}
    assert not parts(store, "unrecorded_input")
    assert not parts(store, "cache_misses")  # the session never used a cache


def test_a_request_pays_only_for_the_slice_that_it_was_sent(store, chat):
    chat.ask(100)
    chat.use("Read", 1000, sent={}, input_tokens=100)
    chat.reply(sent={}, input_tokens=1110)
    chat.ask(100)
    chat.reply(
        sent={"context": [{"type": "message", "role": "system", "content": words(50)}, [-1, 0]]}, input_tokens=150
    )
    assert parts(store, "tool_results") == {"Read": (0, 10_000)}
    assert parts(store, "instructions") == {"system prompt": (0, 500)}


def test_the_sent_ranges_hold_the_messages_of_the_exchange(store, chat):
    rng, asked = random.Random(1), [chat.ask(1) for _ in range(12)]
    chat.add(ContextSet, remove=[asked[3].uuid, asked[7].uuid], append=[asked[1].uuid])
    for _ in range(40):
        chat.add(ModelRequest, context=[[rng.randint(-12, 12), rng.randint(-12, 12)] for _ in range(2)])
    seqs = [each.seq for each in store.session("chat").events(types=Message)]
    for exchange in store.session("chat").requests():
        found = [seq for first, last in exchange.sent_ranges()[0] for seq in seqs if first <= seq <= last]
        assert found == [each.seq for each in exchange.messages]


SENT = {"instructions": words(1000), "tools": [tool("grep", 900)]}


@pytest.mark.parametrize(
    ("cause", "minutes", "change"),
    [
        ("idle past the cache's lifetime", 6, {}),
        ("idle past the cache's lifetime", 6, {"model": "m2"}),
        ("model switch", 0, {"model": "m2"}),
        ("changed instructions", 0, {"sent": SENT | {"instructions": words(1000, "y")}}),
        ("changed tools", 0, {"sent": SENT | {"tools": [tool("find", 900)]}}),
        ("no cause in the log", 4, {}),
    ],
)
def test_a_cache_miss_costs_the_difference_from_a_read(store, chat, cause, minutes, change):
    chat.ask(100)
    chat.reply(sent=SENT, cache_write_tokens=2000)
    chat.now += timedelta(minutes=minutes)
    chat.ask(100)
    chat.reply(**{"sent": SENT} | change, cache_write_tokens=2110)
    assert parts(store, "cache_misses") == {cause: (2000 * (12 - 1), 0)}
    assert parts(store, "instructions") == {"system prompt": (0, 1000 * (12 + 1))}


@pytest.mark.parametrize(("minutes", "cause"), [(50, "no cause in the log"), (61, "idle past the cache's lifetime")])
def test_a_cache_that_was_written_for_an_hour_lasts_that_long(store, chat, minutes, cause):
    chat.ask(2000)
    chat.reply(cache_write_1h_tokens=2000)
    chat.now += timedelta(minutes=minutes)
    chat.ask(100)
    chat.reply(cache_write_1h_tokens=2110)
    assert parts(store, "cache_misses") == {cause: (2000 * 19, 0)}


def test_a_request_aside_does_not_hide_the_cause_of_a_miss(store, chat):
    chat.ask(100)
    chat.reply(sent=SENT, cache_write_tokens=2000)
    chat.reply(sent={"context": [{"type": "message", "role": "user", "content": "Title?"}]}, model="m2", input_tokens=2)
    chat.now += timedelta(minutes=6)
    chat.reply(sent=SENT, cache_write_tokens=2020)
    assert parts(store, "cache_misses") == {"idle past the cache's lifetime": (22_000, 0)}


def test_a_replaced_system_message_is_a_change_of_instructions(store, chat):
    chat.ask(1900, role="system")
    prompt = chat.ask(100)
    reply = chat.reply(cache_write_tokens=2000)
    new = chat.ask(role="system", content=words(1900, "y"))
    chat.add(ContextSet, ranges=[new.uuid, prompt.uuid, reply.message_uuid])
    chat.reply(cache_write_tokens=2010)
    assert parts(store, "cache_misses") == {"changed instructions": (22_000, 0)}


def test_a_compaction_ends_the_cost_of_what_it_covers(store, chat):
    chat.ask(100)
    chat.use("Read", 5000, cache_write_tokens=2100)
    chat.reply(cache_read_tokens=2100, cache_write_tokens=5010)
    chat.add(Usage, model="m1", cache_read_tokens=7110, output_tokens=200)
    chat.add(CompactionBoundary, summary_uuid=chat.ask(200, synthetic=True).uuid)
    chat.ask(100)
    chat.reply(cache_write_tokens=2300)
    assert parts(store, "compaction") == {"writing summaries": (27_110, 0), "sending summaries": (0, 2400)}
    assert parts(store, "tool_results") == {"Read": (0, 60_000)}
    assert parts(store, "cache_misses") == {"compacted or edited history": (0, 22_000)}


def test_a_compaction_that_drops_only_the_system_message_is_still_the_cause(store, chat):
    chat.ask(100, role="system")
    prompt = chat.ask(2000)
    chat.reply(cache_write_tokens=2100)
    chat.add(CompactionBoundary, summary_uuid=chat.ask(50, synthetic=True).uuid, kept_uuids=[prompt.uuid])
    chat.reply(cache_write_tokens=2050)
    assert parts(store, "cache_misses") == {"compacted or edited history": (0, 22_000)}


def test_a_compaction_by_the_server_is_measured(store, chat):
    chat.ask(100)
    chat.reply(input_tokens=1100, output_tokens=60, compactions=[{"input_tokens": 1000, "output_tokens": 50}])
    assert parts(store, "compaction") == {"writing summaries": (15_000, 0)}


def test_subagents_count_whole_but_forks_are_none(store, chat, emit):
    chat.ask(100)
    chat.reply(input_tokens=100)
    chat.add(Usage, model="m1", agent_id="a1", agent="explore", input_tokens=700)
    child = Chat(emit, "child")
    child.add(SessionStarted, parent_session_id="chat")
    child.add(Usage, model="m1", input_tokens=300)
    store.fork("chat", new_id="fork")
    Chat(emit, "fork").reply(input_tokens=110)
    assert parts(store, "subagents") == {"explore": (7000, 0), "unnamed": (3000, 0)}


@pytest.mark.parametrize(
    ("thinking", "counted", "expected"),
    [(words(5), 90, (9000, 0)), (words(90), 0, (0, 9000)), ("", 0, (0, 9000))],
    ids=["counted", "shown", "hidden"],
)
@pytest.mark.parametrize("is_sent_again", [True, False])
def test_reasoning(store, chat, thinking, counted, expected, is_sent_again):
    chat.ask(100)
    blocks = Thinking(thinking=thinking), Text(text=words(10))
    chat.reply(*blocks, input_tokens=100, output_tokens=100, reasoning_tokens=counted)
    chat.ask(100)
    chat.reply(input_tokens=210 + 90 * is_sent_again)
    again = {"sending it again": (0, 900)} if is_sent_again else {}
    assert parts(store, "reasoning") == {"thinking": expected} | again


def test_failed_and_repeated_calls_take_the_call_and_its_result(store, chat):
    chat.ask(100)
    chat.use("Bash", 90, is_error=True, input_tokens=100)
    chat.use("Read", 90, input_tokens=200)
    chat.use("Read", 90, input_tokens=300)
    chat.use("Read", 90, "y", input_tokens=400)  # the same call with another result is no repeat
    chat.reply(input_tokens=500)
    assert parts(store, "failed_calls") == {"Bash": (1000, 4000)}
    assert parts(store, "repeated_calls") == {"Read": (1000, 2000)}
    assert parts(store, "tool_results") == {"Read": (0, 900 * (3 + 1))}


def test_failed_and_lost_requests(store, chat):
    chat.ask(100)
    request = chat.add(ModelRequest, model="m1").uuid
    chat.add(Usage, model="m1", request_uuid=request, input_tokens=100)
    chat.add(RequestFinished, request_uuid=request, status="error")
    chat.add(ModelRequest, model="m1")
    assert parts(store) == {("failed_requests", "broke off"): (1000, 0), ("failed_requests", "lost"): (0, 0)}
    assert cost_drivers(store).drivers[0].is_lower_bound


def test_what_cannot_be_explained_is_named(store, chat):
    chat.ask(100)
    chat.reply(input_tokens=100, cost_usd="0.5")
    chat.reply(model="no-such-model", input_tokens=100)
    chat.add(Usage, model="m1", input_tokens=100)
    chat.add(Usage, model="m1", input_tokens=200, is_sum=True)
    assert parts(store, "unexplained") == {
        "reported cost without rates": (500_000, 0),
        "no price": (0, 0),
        "usage without messages": (1000, 0),
        "sums of several requests": (2000, 0),
    }


def test_a_corrected_response_is_explained_as_corrected(store, chat):
    chat.ask(100)
    chat.add(
        UsageCorrection, usage_uuid=chat.reply(input_tokens=100, web_searches=1).uuid, output_tokens=20, web_searches=1
    )
    assert parts(store) == {
        ("fees", "web searches"): (20_000, 0),
        ("replies", "writing them"): (3000, 0),
        ("prompts", "user messages"): (0, 1000),
    }


def test_one_response_that_is_stored_around_its_results_is_one_reply(store, chat):
    chat.ask(100)
    for number, block in enumerate([call("Read", 10), call("Grep", 10)]):
        message = chat.add(Message, role="assistant", content=[block], native={"message": {"id": "msg_1"}})
        if not number:
            chat.add(Usage, model="m1", message_uuid=message.uuid, input_tokens=100, output_tokens=20)
        chat.add(ToolResult, tool_call_id=block.id, content=words(100))
    assert parts(store, "tool_calls") == {"Read": (0, 1000), "Grep": (0, 1000)}


def test_a_context_that_makes_no_sense_leaves_the_cost_in_the_total(store, chat):
    chat.reply(sent={"context": [["a"]]}, input_tokens=100)
    assert parts(store) == {("unexplained", "records that cannot be read"): (2000, 0)}


def random_session(rng, chat):
    said, usages = [chat.ask().uuid], []
    for _ in range(25):
        chat.now += timedelta(minutes=rng.choice([0, 0, 7, 600]))
        counts = {name: rng.choice([0, 3, rng.randrange(9000)]) for name in ("input_tokens", "cache_read_tokens")}
        counts |= {"cache_write_tokens": rng.randrange(3) * 1777, "model": rng.choice(["m1", "m1", "m2", "other"])}
        counts |= rng.choice([{}, {}, {"tags": {"team": "a"}}, {"cost_usd": "0.0000000000000000123"}])
        counts |= rng.choice(
            [{}, {}, {"reasoning_tokens": 7, "output_tokens": 20}, {"lower_bound": True}, {"agent_id": "sub"}]
        )
        match rng.randrange(9):
            case 0:
                said.append(chat.ask(rng.randrange(500)).uuid)
            case 1 | 2:
                chat.use(rng.choice(["Read", "mcp__a__b"]), rng.choice([0, 700]), is_error=rng.random() < 0.3, **counts)
            case 3:
                usages.append(chat.reply(sent=rng.choice([None, SENT, {"context": [[-2, 0]]}]), **counts).uuid)
            case 4:
                usages.append(chat.add(Usage, **counts).uuid)
            case 5 if usages:
                change = rng.choice(
                    [
                        {"output_tokens": 9, "cost_usd": "0.0009"},
                        {"cost_usd": "-0.001"},
                        {"model": "m2", "cost_usd": "1"},
                    ]
                )
                chat.add(UsageCorrection, usage_uuid=rng.choice(usages), **change)
            case 6:
                chat.add(CompactionBoundary, summary_uuid=chat.ask(50, synthetic=True).uuid)
            case 7:
                chat.add(ContextSet, append=[rng.choice(said)])
            case 8:
                chat.add(ModelRequest, model="m1")


@pytest.mark.also_on_postgres
def test_the_parts_add_up_to_the_bill_for_any_filter(store, emit):
    rng = random.Random(18)
    for name in "abcde":
        random_session(rng, Chat(emit, name))
    store.fork("a", new_id="fork")
    random_session(rng, Chat(emit, "fork"))
    choices = {
        "since": ["2026-03-02", "2026-03-03"],
        "until": ["2026-03-03", "2026-03-04"],
        "tz": ["Asia/Kathmandu"],
        "models": ["m1", "m2", "M*"],
        "tags": [{"team": "a"}],
        "sessions": ["fork", ["a", "c"]],
    }
    assert len({kind for kind, _ in parts(store)}) >= 12
    for _ in range(12):
        parts(store, **{name: rng.choice(choices[name]) for name in rng.sample(sorted(choices), 2)})


def test_the_command_prints_a_table_whose_commands_show_the_turn(store, chat, sink, cli):
    read_a_file(chat)
    chat.add(Usage, model="no-such-model", input_tokens=1)
    sink.flush()
    lines = cli("cost", "--drivers", "chat").stdout.splitlines()
    assert lines[2].split() == ["Tool", "results", "$0.0650", "65.8%", "$0.0650"]
    assert any(line.startswith("Not in the total: 1 request without a price") for line in lines)
    command = next(line for line in lines if "eventsink show" in line)
    shown = cli(*shlex.split(command)[1:]).stdout
    assert "Read" in shown
    assert "turn 2" not in shown.lower()

    report = json.loads(cli("cost", "--drivers", "--json").stdout)
    assert report["drivers"] == cost_drivers(store).to_json()["drivers"]
    rows = list(csv.DictReader(cli("cost", "--drivers", "--csv").stdout.splitlines()))
    assert sum(Decimal(row["cost_usd"] or 0) for row in rows) == Decimal(report["total"]["cost_usd"])
    assert "does not go with" in cli("cost", "--drivers", "--by", "day", status=2).stderr


def test_a_damaged_session_is_skipped_as_cost_skips_it(store, chat, emit, sink, cli):
    read_a_file(chat)
    read_a_file(Chat(emit, "bad"))
    sink.close()
    path = log_path(store, "bad")
    path.write_bytes(path.read_bytes().replace(b"xxxx", b"yyyy", 1))
    assert "1 session that could not be read (bad)" in cli("cost", "--drivers", status=1).stdout
    assert parts(store, "tool_results") == {"Read": (0, 65_000)}
