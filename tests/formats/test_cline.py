import json

import pytest
from helpers import needs_samples, texts
from support.coding_agents import check_samples

from eventsink import ToolResult, import_sessions
from eventsink.formats.cline import IMPORTER
from eventsink.testing import check_importer

T = 1_760_000_000_000
BILLED = {"modelInfo": {"id": "gpt-4.1"}, "metrics": {"inputTokens": 100, "cacheReadTokens": 60, "outputTokens": 7}}
FAILED = [{"query": "a.py", "result": "", "error": "no file", "success": False}]
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": '<user_input mode="act">Read a.py</user_input>'}]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "read_files", "input": {}}]} | BILLED,
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": FAILED}]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Missing."}]}
    | BILLED,
]


def write(home, numbers, status, **fields):
    (folder := home / "s").mkdir(parents=True, exist_ok=True)
    messages = [MESSAGES[n] | {"id": f"m{n}", "ts": T + n} | fields for n in numbers]
    document = {"version": 1, "agent": "lead", "sessionId": "s", "messages": messages, "system_prompt": "Help."}
    (folder / "s.messages.json").write_text(json.dumps(document, indent=2))
    details = {"title": "Reading", "git": {"branch": "main"}}
    (folder / "s.json").write_text(
        json.dumps({"session_id": "s", "status": status, "cwd": "/srv", "metadata": details})
    )
    return home


@needs_samples
def test_real_sessions_equal_the_ledger(store):
    for id_, expected in check_samples(store, "cline").items():
        meta = store.session(id_).meta
        assert (meta.parent_session_id, meta.workspace) == (expected.get("parent"), "/home/dev/shop-api")
        assert (meta.status == "completed") == (expected["scenario"] != "killed")


@pytest.mark.parametrize(("status", "ending"), [("completed", "completed"), ("cancelled", "interrupted")])
def test_a_rewritten_document_adds_only_what_is_new(store, tmp_path, status, ending):
    home, earlier = write(tmp_path / "now", range(4), status), write(tmp_path / "then", range(2), "running")
    totals = {"input_tokens": 80, "cache_read_tokens": 120, "output_tokens": 14, "lower_bound_requests": 1}
    check_importer(IMPORTER, home, {"s": totals}, earlier=earlier)

    import_sessions(store, home)

    session = store.session("s")
    assert texts(session.context()) == ["Read a.py", "", "no file", "Missing."]
    assert [each.is_error for each in session.events(types=ToolResult)] == [True]
    assert (session.meta.name, session.meta.metadata, session.meta.status) == ("Reading", {"branch": "main"}, ending)


def test_messages_that_leave_the_document_leave_the_context_and_stay_on_the_bill(store, tmp_path):
    import_sessions(store, write(tmp_path / "home", range(3), "running"))
    import_sessions(store, write(tmp_path / "home", [0, 3], "completed"))

    assert (texts(store.session("s").context()), store.costs().total.requests) == (["Read a.py", "Missing."], 2)


def test_a_document_without_messages_makes_no_session(store, tmp_path):
    assert (import_sessions(store, write(tmp_path / "home", [], "running")).ok, list(store.sessions())) == (True, [])


@pytest.mark.parametrize(("model", "marked"), [("gpt-4o", 0), ("gpt-5", 1), ("openai/o3", 1), ("gemini-2.5-pro", 1)])
def test_a_model_that_may_hide_its_reasoning_is_marked(store, tmp_path, model, marked):
    import_sessions(store, write(tmp_path / "home", range(2), "running", modelInfo={"id": model}))

    assert store.session("s").meta.cost.lower_bound_requests == marked
