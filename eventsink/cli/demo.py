"""This module is the `demo` command, which records a scripted agent that needs no key and no network."""

from __future__ import annotations

import shlex
import tempfile
from datetime import timedelta
from typing import Any

import typer

from eventsink import events as ev
from eventsink.bus import EventBus
from eventsink.cli.common import say
from eventsink.cli.cost import print_report
from eventsink.cli.show import print_session
from eventsink.events.base import now
from eventsink.sink import SessionPersistenceSink
from eventsink.storage.ids import new_session_id
from eventsink.store import EventStore

MODEL, SMALL_MODEL = "claude-sonnet-4-6", "claude-haiku-4-5"


def demo(context: typer.Context) -> None:
    """Record a small scripted agent, then show its transcript and cost.

    It uses a scratch folder unless --root is given.

    \b
    Example:
      eventsink --root runs demo
    """
    store = EventStore(context.obj or tempfile.mkdtemp(prefix="eventsink-demo-"))
    session_id = new_session_id("demo")
    with SessionPersistenceSink(store, strict=True) as sink:
        _ScriptedAgent(sink.bus, session_id).fix_the_test()
    backend = store.internals.backend
    print_session(backend.session(session_id))
    say("")
    print_report(store.costs("model", sessions=[session_id]))
    if backend.folder:
        say(f"\nThe files are in {store.session(session_id).session_dir}")
        say("  events.jsonl  every event, hash-chained\n  meta.json     status, counts and cost totals")
    else:
        say("\nThe session is in PostgreSQL. Commands read its password from the URL, $PGPASSWORD or ~/.pgpass.")
    say(f"Next: eventsink --root {shlex.quote(str(backend.location))} verify   (or ls, show last, cost)")


class _ScriptedAgent:
    def __init__(self, bus: EventBus, session_id: str) -> None:
        self.bus, self.session_id = bus, session_id

    def fix_the_test(self) -> None:
        self.emit(ev.SessionStarted(goal="Fix the failing test", model=MODEL, provider="anthropic"))
        self.emit(ev.Message(role="user", content="The invoice test is failing. Please fix it."))

        tests = ev.ToolCall(id="call_1", name="run_tests", arguments={"path": "tests"}, side_effect="read_only")
        self.reply(
            [ev.Text(text="I'll run the tests first."), tests],
            input_tokens=40,
            cache_write_tokens=2100,
            output_tokens=65,
        )
        self.result(tests, "FAILED test_invoice: total is 0.30000000000000004, expected 0.30", 840, is_error=True)

        summary = ev.Message(
            role="system", content="Summary: test_invoice fails because prices are floats.", synthetic=True
        )
        self.emit(
            summary,
            ev.Usage(model=SMALL_MODEL, input_tokens=2300, output_tokens=30, message_uuid=summary.uuid),
            ev.CompactionBoundary(turn=1, compacted_count=3, summary_uuid=summary.uuid),
        )

        change = {"path": "invoice.py", "old": "float(price)", "new": "Decimal(price)"}
        edit = ev.ToolCall(id="call_2", name="edit_file", arguments=change, side_effect="mutating")
        self.reply(
            [ev.Text(text="Money should be a Decimal."), edit],
            input_tokens=90,
            cache_read_tokens=2100,
            output_tokens=110,
        )
        self.emit(ev.Interrupt(reason="approval", pending_tool_calls=[edit]))
        self.emit(ev.Approval(tool_call_id=edit.id, decision="approved", by="user"), ev.InterruptCleared())
        self.result(edit, "1 line changed", 12)

        self.reply(
            "**Done:** `invoice.py` now adds prices as decimals.",
            input_tokens=160,
            cache_read_tokens=2100,
            output_tokens=25,
        )
        self.emit(ev.SessionFinished(status="completed"))

    def emit(self, *events: ev.Event) -> None:
        self.bus.emit(self.session_id, *events)

    def reply(self, content: str | list[ev.Block], **tokens: Any) -> None:
        message = ev.Message(role="assistant", content=content)
        self.emit(message, ev.Usage(message_uuid=message.uuid, **tokens))

    def result(self, call: ev.ToolCall, output: str, milliseconds: int, is_error: bool = False) -> None:
        finished = now()
        audit = ev.Audit(started_at=finished - timedelta(milliseconds=milliseconds), finished_at=finished)
        self.emit(ev.ToolResult(tool_call_id=call.id, content=output, is_error=is_error, audit=audit))
