import random
from copy import deepcopy
from dataclasses import astuple

import pytest

from eventsink.projections.tool_calls import OpenToolCalls
from eventsink.projections.tool_runs import ToolRuns, call_ids_in


def record(seq, kind, **fields):
    given = {name: value for name, value in fields.items() if value is not None}
    return {
        "seq": seq,
        "uuid": f"u{seq}",
        "type": kind,
        "ts": f"2026-03-01T00:{seq // 60 % 60:02}:{seq % 60:02}Z",
    } | given


def calls(*ids):
    return [{"type": "tool_call", "id": each, "name": "tool"} for each in ids]


def random_records(rng, kinds=("message", "tool_result", "approval", "interrupt", "interrupt_cleared")):
    for seq in range(1, 80):
        yield record(
            seq,
            rng.choice(kinds),
            agent_id=rng.choice([None, None, "sub"]),
            content=calls(*rng.sample("abcdef", rng.randrange(3))),
            pending_tool_calls=calls(*rng.sample("abcdef", rng.randrange(3))),
            tool_call_id=rng.choice("abcdef"),
            call_message_uuid=rng.choice([None, None, f"u{rng.randrange(seq)}"]),
            decision=rng.choice(["approved", "rejected"]),
            deferred=rng.choice([None, True]),
        )


@pytest.mark.parametrize("seed", range(40))
def test_carrying_on_from_only_the_runs_that_a_record_names_equals_one_pass(seed):
    whole, rows, early = ToolRuns(), {}, {}
    for each in random_records(random.Random(seed)):
        whole.apply(each, each["seq"])
        ids = call_ids_in(each)
        loaded = deepcopy([run for run in rows.values() if run.id in ids or run.waiting])
        part = ToolRuns(loaded, {name: early.pop(name) for name in ids if name in early})
        rows |= {run.key: run for run in part.apply(each, each["seq"])}
        early |= part.early_approvals
    assert [astuple(run) for run in rows.values()] == [astuple(run) for run in whole.runs]
    assert early == whole.early_approvals


@pytest.mark.parametrize("seed", range(40))
def test_a_result_that_closes_an_open_call_answers_the_run_of_that_call(seed):
    runs, open_calls = ToolRuns(), OpenToolCalls()
    for each in random_records(random.Random(seed), ("message", "tool_result")):
        each.pop("call_message_uuid", None)
        open_calls.apply(each, each["seq"])
        runs.apply(each, 0)
        unanswered = [(run.seq, run.id) for run in runs.runs if not run.answer]
        assert sorted(unanswered) == sorted((call.seq, call.tool_call_id) for call in open_calls)


def test_a_limit_forgets_the_oldest_calls():
    runs = ToolRuns(limit=2)
    for seq, name in enumerate("abc", 1):
        runs.apply(record(seq, "message", content=calls(name)), 0)
    answered = [runs.apply(record(9, "tool_result", tool_call_id=name), 0)[0] for name in "cba"]
    assert [run.source for run in answered] == ["message", "message", "tool_result"]
    assert runs.runs == []
