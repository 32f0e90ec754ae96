"""This module checks an importer against a coding agent's real files and the ledger of its mock API."""

import json

from helpers import SAMPLES

from eventsink import Message, import_sessions
from eventsink.formats import format_named
from eventsink.testing import check_importer


def check_samples(store, name, session_id=str, earlier=None, traceless=()):
    """Hold the importer to `expected.json`, and leave the sessions in `store`. `session_id` maps the program's ids.

    `traceless` names the scenarios with a request of which the files hold no sign, so that nothing can mark it.
    """
    folder = SAMPLES / "coding-agents" / name
    sessions = {
        session_id(key): each for key, each in json.loads((folder / "expected.json").read_text())["sessions"].items()
    }

    report = import_sessions(store, folder / "home")

    assert (report.ok, sorted(report.imported)) == (True, sorted(sessions))
    for id_, expected in sessions.items():
        cost, messages = store.session(id_).meta.cost, store.session(id_).events(types=Message)
        written = cost.cache_write_tokens + cost.cache_write_1h_tokens
        counts = {"input": cost.input_tokens, "cache_read": cost.cache_read_tokens, "cache_write": written}
        assert counts | {"output": cost.output_tokens} == expected["recorded"], id_
        own = [each for each in messages if not each.inherited]
        prompts = [each.text for each in own if each.role == "user" and not (each.synthetic or each.agent_id)]
        assert (prompts, sum(len(each.tool_calls) for each in own)) == (expected["prompts"], expected["tool_calls"]), (
            id_
        )
        is_marked = cost.lower_bound_requests or cost.unpriced_requests
        assert is_marked or expected["recorded"] == expected["billed"] or expected["scenario"] in traceless, id_
    assert store.costs().inherited.requests == 0
    check_importer(format_named(name), folder / "home", {id_: {} for id_ in sessions}, earlier=earlier)
    return sessions
