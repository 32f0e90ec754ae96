"""A reader who follows docs/start-testing.md sees what it says."""

import asyncio
import re

import pytest
from helpers import PROJECT

import eventsink as es


def test_the_bad_run_becomes_a_test_that_catches_its_bug():
    page = (PROJECT / "docs" / "start-testing.md").read_text()
    buggy, test, shown, accept = re.findall(r"(?ms)^```(?:python|py|text)\n(.*?)^```", page)
    fixed = buggy.replace("orders[number]", 'orders.get(number, "unknown")')

    def run(agent_code, step=f"{test}test_an_unknown_order()"):
        exec(agent_code.partition("with suppress")[0] + step, {"asyncio": asyncio})

    run(buggy, 'with suppress(KeyError): asyncio.run(agent.run("Where is my order?", conversation_id="ticket-42"))')
    with es.EventStore("runs") as store:
        es.export_session(store, "ticket-42", "eventsink", "tests/cases/order.jsonl", redact=es.redact_secrets)

    run(buggy)
    with pytest.raises(AssertionError, match=re.escape(shown.strip())):
        run(fixed)
    run(fixed, accept)
    run(fixed)
    with pytest.raises(AssertionError, match=r"- unknown\n  \+ error: The tool failed with KeyError"):
        run(buggy)
