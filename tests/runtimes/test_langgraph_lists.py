"""A list in a graph's state that only grows takes linear space, and every checkpoint still reads back exactly."""

import operator
import random
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from langgraph_graphs import one_node
from langgraph_parts import CONFIG
from roots import edit_log, elsewhere, log_bytes

from eventsink import SessionPersistenceSink, map_text, redact_secrets
from eventsink.errors import EventSinkError
from eventsink.runtimes.langgraph import EventSinkSaver

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 40


@dataclass
class Folder:
    notes: list = field(default_factory=list)


def text(n):
    return random.Random(n).randbytes(200).hex()


def message(n):
    return HumanMessage(text(n)[:9], id=f"m{n}", name=text(n)[:60])


def prepend(old, new):
    return new + old


# Each case has a channel, its type, and the function that gives the nth update from the channel's value.
GROWTH = {
    "texts": ("notes", Annotated[list, operator.add], lambda n, _: [text(n)]),
    "numbers in bulk": ("notes", Annotated[list, operator.add], lambda n, _: list(range(n * 99, n * 99 + 99))),
    "objects": ("notes", Annotated[list, operator.add], lambda n, _: [Folder([text(n)]), {n: b"x"}]),
    "equal items": ("notes", Annotated[list, operator.add], lambda n, _: [text(0)]),
    "no reducer": ("notes", list, lambda n, old: [*(old or ()), text(n)]),
    "tuple": ("notes", Any, lambda n, old: (*(old or ()), text(n))),
    "prepended": ("notes", Annotated[list, prepend], lambda n, _: [text(n)]),
    "sorted": ("notes", Annotated[list, lambda old, new: sorted(old + new)], lambda n, _: [text(n)]),
    "through a set": ("notes", Annotated[list, lambda old, new: list({*old, *new})], lambda n, _: [text(n)]),
    "in a dict": ("notes", Any, lambda n, old: {"step": n, "log": [*(old["log"] if old else ()), text(n)]}),
    "in an object": ("notes", Any, lambda n, old: Folder([*(old.notes if old else ()), text(n)])),
    "in a long list": ("notes", Any, lambda n, old: [*range(9), [*(old[-1] if old else ()), text(n)]]),
    "messages among texts": ("notes", Annotated[list, operator.add], lambda n, _: [message(n), text(n)]),
    "prepended messages": ("notes", Annotated[list, prepend], lambda n, _: [message(3 * n + k) for k in range(3)]),
    "dicts as messages": (
        "messages",
        Annotated[list, operator.add],
        lambda n, _: [{"role": "user", "content": text(n)[:40], "x": text(n)}],
    ),
    "records named messages": ("messages", Annotated[list, operator.add], lambda n, _: [{"body": text(n)}]),
}


def assert_linear(store):
    """The last quarter of the checkpoints takes no more room than the second."""
    ends = [each.end.offset for each in store.session("t").records() if each.fields.get("key") == "checkpoint"]
    quarter = len(ends) // 4
    assert ends[-1] - ends[-1 - quarter] < 1.3 * (ends[2 * quarter] - ends[quarter])


@pytest.mark.parametrize("case", GROWTH)
def test_a_growing_list_takes_linear_space(store, case):
    name, kind, update = GROWTH[case]
    builder = StateGraph(TypedDict("State", {name: kind, "n": int}))
    builder.add_node("grow", lambda now: {name: update(now["n"], now.get(name)), "n": now["n"] + 1})
    builder.add_edge(START, "grow").add_conditional_edges("grow", lambda now: END if now["n"] == STEPS else "grow")

    states = list(
        builder.compile(EventSinkSaver(store)).stream({"n": 0}, CONFIG, stream_mode="values", durability="sync")
    )

    assert_linear(store)
    saved = builder.compile(EventSinkSaver(elsewhere(store))).get_state_history(CONFIG)
    assert repr([each.values for each in saved][-2::-1]) == repr(states)


class Notes(TypedDict):
    notes: Annotated[list, operator.add]


def test_a_list_that_is_sent_on_to_a_subgraph_is_not_stored_again(store):
    class Count(TypedDict):
        notes: list
        size: int

    inner = one_node(lambda now: {"size": len(now["notes"])}, Count)(None)
    builder = StateGraph(Notes).add_node("grow", lambda now: {"notes": [text(inner.invoke(now)["size"])]})
    builder.add_edge(START, "grow")
    builder.add_conditional_edges("grow", lambda now: END if len(now["notes"]) == STEPS else Send("grow", now))

    builder.compile(EventSinkSaver(store)).invoke({"notes": []}, CONFIG, durability="sync")

    assert_linear(store)


def test_a_redacted_list_grows_linearly_across_runs_and_restarts(store):
    def redact(event):
        return map_text(event, lambda each: each.replace("secret", "***"))

    for n in range(STEPS):
        with SessionPersistenceSink(store, strict=True, redact=redact) as sink:
            graph = one_node(lambda now: {"notes": [f"secret {text(len(now['notes']))}"]}, Notes)(EventSinkSaver(sink))
            graph.invoke({"notes": []}, CONFIG, durability="sync")
            assert graph.get_state(CONFIG).values["notes"][-1] == f"*** {text(n)}"

    assert_linear(store)
    assert b"secret" not in log_bytes(store, "t")


def put(saver, config, value, version):
    checkpoint = empty_checkpoint() | {"channel_values": {"value": value}, "channel_versions": {"value": version}}
    return saver.put(config, checkpoint, {}, {"value": version})


def test_a_long_list_under_a_secret_name_is_still_masked(store):
    with SessionPersistenceSink(store, strict=True, redact=redact_secrets) as sink:
        config = put(saver := EventSinkSaver(sink), CONFIG, {"password": list(map(text, range(9)))}, 1)

        assert saver.get(config)["channel_values"]["value"] == {"password": ["[REDACTED]"] * 9}


@pytest.mark.parametrize("seed", range(3))
def test_any_change_to_a_list_reads_back(store, seed):
    rng, saver, items, saved = random.Random(seed), EventSinkSaver(store), [], {}
    choices = [1, True, 1.0, "1", "\0001", None, [1], (1,), {"@spliced_list": "x"}, [text(0)] * 6, *map(text, range(9))]
    config = CONFIG
    for version in range(60):
        start = rng.randint(0, len(items))
        items = [*items[:start], *rng.choices(choices, k=rng.randrange(6)), *items[start + rng.randrange(3) :]]
        if rng.random() < 0.1:
            rng.shuffle(items)
        config = put(saver, config, items, version)
        saved[config["configurable"]["checkpoint_id"]] = repr(items)

    found = EventSinkSaver(elsewhere(store)).list(CONFIG)
    assert {each.checkpoint["id"]: repr(each.checkpoint["channel_values"]["value"]) for each in found} == saved


def test_a_list_whose_start_was_lost_is_not_read_as_if_it_were_whole(store):
    saver = EventSinkSaver(store)
    config = put(saver, put(saver, CONFIG, list(map(text, range(6))), 1), list(map(text, range(7))), 2)
    store.close()
    edit_log(store, "t", text(0).encode(), text(99).encode())
    store.repair("t")

    with pytest.raises(EventSinkError, match="has lost to damage a record"):
        saver.get(config)
