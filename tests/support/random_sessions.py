"""Seeded sessions in which records come early, late and twice, and call ids are used again."""

import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import eventsink as es


def random_events(seed, turns=14):
    """Yield a session's events. The seed also decides which kinds of disorder it has, so that some have few."""
    rng = random.Random(seed)
    kinds = ["reply", "call", "call", "usage"]
    odd = ["late", "early", "correction", "result", "approval", "interrupt", "cleared", "rewind", "state", "dangling"]
    kinds += rng.sample(odd, rng.randrange(len(odd) + 1))
    reuses_ids = rng.random() < 0.3
    messages, usages, call_ids, promised = [], [], ["never-made"], []
    clock = (datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=n) for n in range(10**6))

    def message(role, content, **fields):
        uuid = promised.pop() if promised and rng.random() < 0.5 else f"m{len(messages)}"
        messages.append(uuid)
        return es.Message(uuid=uuid, role=role, content=content, ts=next(clock), **fields)

    def usage(message_uuid, **fields):
        usages.append(f"u{len(usages)}")
        cost = Decimal(rng.randrange(1, 100)) / 100
        return es.Usage(uuid=usages[-1], message_uuid=message_uuid, model="m", input_tokens=9, cost_usd=cost, **fields)

    def result(call_id, **fields):
        return es.ToolResult(tool_call_id=call_id, is_error=rng.random() < 0.3, ts=next(clock), **fields)

    for turn in range(turns):
        yield message("user", f"prompt {turn}")
        for _ in range(rng.randrange(7)):
            lane = rng.choice([{}, {}, {}, {"agent_id": "a"}, {"agent_id": "a", "agent": "scout"}])
            next_id = rng.choice("xy") if reuses_ids else f"c{len(call_ids)}"
            some_id = rng.choice([*call_ids[-3:], rng.choice(call_ids), next_id, f"c{len(call_ids) + 4}"])
            match rng.choice(kinds):
                case "reply":
                    yield message("assistant", "words", **lane)
                case "call":
                    call_ids.append(next_id)
                    call = es.ToolCall(id=next_id, name=f"tool{len(call_ids)}", arguments={"q": "words"})
                    yield message("assistant", [call], **lane)
                    if rng.random() < 0.7:
                        yield result(next_id, **lane)
                case "usage":
                    yield usage(rng.choice([messages[-1], None]), **lane)
                case "late":
                    yield usage(rng.choice(messages), **lane)
                case "early":
                    promised.append(f"p{len(usages)}")
                    yield usage(promised[-1], **lane)
                case "dangling":
                    yield usage("nowhere", agent="titles")
                case "correction" if usages:
                    yield es.UsageCorrection(usage_uuid=rng.choice(usages), cost_usd="0.05", input_tokens=1)
                case "result":
                    yield result(some_id, **lane)
                case "approval":
                    decision = rng.choice(["approved", "rejected"])
                    yield es.Approval(tool_call_id=some_id, decision=decision, ts=next(clock), **lane)
                case "interrupt":
                    pending = [es.ToolCall(id=some_id, name="pending", arguments={})]
                    yield es.Interrupt(reason="approval", pending_tool_calls=pending, ts=next(clock), **lane)
                case "cleared":
                    yield es.InterruptCleared(ts=next(clock), **lane)
                case "rewind":
                    yield es.ContextSet(**{rng.choice(["remove", "append"]): [(2, rng.randrange(2, 3 + turn))]})
                case "state":
                    yield es.StateSaved(namespace="myapp", key="k", value=turn, internal=rng.choice([None, True]))
