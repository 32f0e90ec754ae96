"""Search by prefix, by patterns and by days as people write them, with either index and without one."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from helpers import calling, user

import eventsink as es
from eventsink.index.search import query as query_module
from eventsink.testing import MemoryFileSystem

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


@pytest.fixture(params=["index", "scan", "postgres"])
def store(request, root, caplog):
    root = request.getfixturevalue("postgres_url") if request.param == "postgres" else root
    with es.EventStore(root, fs=MemoryFileSystem() if request.param == "scan" else None) as store:
        yield store
    assert not caplog.get_records("call"), "the index must answer by itself"


def found(store, query, **filters):
    return sorted(hit.uuid for hit in store.search(query, **filters))


def test_a_prefix_finds_and_marks_the_words_that_it_begins(store, emit):
    texts = ["Connection REFUSED", "unrefused connections", "git push --force", "brute force", "src/cart.py", "東京都"]
    texts += ["die Straße", "Достопримечательность", "C++ code", "q" * 20_000, "refuge"]
    emit("s", *(user(text, uuid=text[:30]) for text in texts))
    expected = {
        "refus": [["REFUSED"]],
        "re": [["REFUSED"], ["refuge"]],
        "conn unref": [["unrefused", "connections"]],
        '"connection r"': [["Connection REFUSED"]],
        '"conn refused"': [],
        "refusedly": [],
        "fused": [],
        "--for": [["force"]],
        "src/ca": [["src/cart"]],
        "東京": [["東京"]],
        "stras": [["Straße"]],
        "достоприм": [["Достопримечательность"]],
        "q" * 40: [["q" * 200]],
        "q" * 20_001: [],
    }

    for query, marks in expected.items():
        hits = store.search(query, prefix=True)
        assert sorted([hit.snippet[a:b] for a, b in hit.highlights] for hit in hits) == marks, query[:50]
    assert found(store, "c++", prefix=True) == ["C++ code"]
    assert found(store, "refus") == found(store, "--for") == []


def test_a_prefix_finds_what_a_plain_reading_finds(store, emit):
    rng = random.Random(18)
    texts = [["".join(rng.choices("ab", k=rng.randint(1, 8))) for _ in range(4)] for _ in range(80)]
    emit("s", *(user(" ".join(words), uuid=str(n)) for n, words in enumerate(texts)))

    for words in texts[:12]:
        start = words[1][: rng.randint(1, 8)]
        for query in (start, f"{words[0]} {start}"):
            expected = sorted(str(n) for n, each in enumerate(texts) if f" {query}" in f" {' '.join(each)}")
            assert found(store, f'"{query}"', prefix=True, limit=100) == expected


def test_a_prefix_reaches_past_many_newer_records_that_nearly_match(store, emit, monkeypatch):
    monkeypatch.setattr(query_module, "_FEWEST_RANKED", 2)
    emit("s", user("see item999", uuid="old", ts=NOON), *(user(f"item{n} see") for n in range(120)))

    assert found(store, '"see item"', prefix=True, limit=1) == ["old"]


def test_a_prefix_ranks_an_older_better_match_first(store, emit):
    emit("s", user("migrate migration", uuid="best", ts=NOON), *(user(f"migrated {'x ' * 50}") for _ in range(5)))

    assert found(store, "migr", prefix=True, limit=1) == ["best"]


def test_tools_are_named_in_any_case_or_by_pattern(store, emit):
    names = ["Bash", "bash", "mcp__GitHub__get_issue", "mcp__gitlab__get", "odd[1]"]
    emit("s", *(calling("needle", name=name, uuid=name) for name in names), user("needle"))
    emit("s", es.ToolResult(tool_call_id="needle", tool_name="odd[1]", content="needle", uuid="result"))

    assert found(store, "needle", tools="BASH") == names[:2]
    assert found(store, "needle", tools="MCP__*") == found(store, "need", tools="*get*", prefix=True) == names[2:4]
    assert found(store, "needle", tools=["mcp__github__*", "b?sh"]) == names[:3]
    assert found(store, "needle", tools="odd[1]") == ["odd[1]", "result"]
    assert found(store, "needle", tools="bas") == found(store, "needle", tools=[]) == []
    assert [hit.tool for hit in store.search("needle", tools="*hub*")] == [names[2]]


def test_days_are_written_as_people_do_and_begin_in_the_zone(store, emit):
    now = datetime.now(UTC)
    times = {"feb": "2020-02-29T23:30Z", "mar": "2020-03-01T00:30Z", "week": now - timedelta(days=5), "now": now}
    emit("s", *(user("needle", uuid=name, ts=ts) for name, ts in times.items()))

    assert found(store, "needle", since="2020-02", until="2020-02") == ["feb"]
    assert found(store, "needle", since="2020-03", until="2020-03", tz="Europe/Paris") == ["feb", "mar"]
    assert found(store, "needle", until="2020-03-01T01:00", tz="Europe/Paris") == ["feb"]
    assert found(store, "needle", until="2020-03-01T01:00Z", tz="Europe/Paris") == ["feb", "mar"]
    assert found(store, "needle", since="7d", until="2d") == ["week"]
    assert found(store, "needle", since="yesterday", until="today") == ["now"]
    with pytest.raises(es.InvalidArgumentError, match="7d"):
        store.search("needle", since="2020-13")


def test_sessions_are_chosen_by_program_project_and_branch(store, emit):
    for name, program, branch in (("shop", "codex", "main"), ("blog", "claude-code", "fix/tax")):
        emit(name, es.SessionStarted(workspace=f"/w/{name}", program=program, metadata={"branch": branch}))
        emit(name, user("needle", uuid=name))

    assert found(store, "needle", programs="CLAUDE*") == found(store, "needle", branches="fix/*") == ["blog"]
    assert found(store, "needle", projects="shop") == ["shop"]
    assert found(store, "needle", projects="shop", sessions="blog") == found(store, "needle", programs="pi") == []
