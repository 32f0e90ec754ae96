"""What a search finds, with either index and without one."""

import json
import unicodedata
from datetime import UTC, date, datetime, timedelta, timezone
from itertools import count

import pytest
from helpers import assistant, calling, user
from hypothesis import given, settings
from hypothesis import strategies as st

import eventsink as es
from eventsink.testing import MemoryFileSystem

SHA = "9fceb02d0ae598e95dc970b74767f19372d61af8"
NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


@pytest.fixture(params=["index", "scan", "postgres"])
def store(request, root, caplog):
    root = request.getfixturevalue("postgres_url") if request.param == "postgres" else root
    store = es.EventStore(root, fs=MemoryFileSystem() if request.param == "scan" else None)
    yield store
    store.close()
    assert not caplog.get_records("call"), "the index must answer by itself"


def found(store, query, **filters):
    return sorted(hit.uuid for hit in store.search(query, **filters))


def marked(hit):
    return [hit.snippet[start:end] for start, end in hit.highlights]


def test_what_people_paste_finds_its_record_and_no_other(store, emit):
    pasted = ["foo:bar", "rm -rf", "--force", "/usr/lib/foo.py", r"C:\Users\x", "https://example.com/a?b=1", "fn()"]
    pasted += [
        "a[0]",
        "it's",
        "AND",
        "C++",
        "F#",
        SHA,
        SHA + SHA[:24],
        "東京",
        "서울",
        "ภาษา",
        "हिन्दी",
        "✅",
        "z" * 70_000,
    ]
    pasted += ["Достопримечательностями", "read_file", "é" * 20_000]
    emit("s", *(user(f"before {text} after", uuid=f"{n}") for n, text in enumerate(pasted)))
    emit("s", user(f"bar foo, brute-force, c, f, rm, 京東, file read, {SHA[:39]}, हिन्दू, {'z' * 69_999}"))

    assert [found(store, text) for text in pasted] == [[f"{n}"] for n in range(len(pasted))]


@pytest.mark.parametrize(
    ("text", "query", "highlighted"),
    [
        ("Un CAFÉ, s'il vous plaît", "cafe PLAIT", ["CAFÉ", "plaît"]),
        (unicodedata.normalize("NFD", "un café"), "café", ["café"]),
        ("die Straße in Łódź", "strasse lodz", ["Straße", "Łódź"]),
        ("私は東京都に住んでいます", "東京", ["東京"]),
        ("ＡＢＣをgit pushして", "abc push", ["ＡＢＣ", "push"]),  # noqa: RUF001
        ("서울에서 만나요", "서울", ["서울"]),
        ("🙂 ﬁle — file", "file", ["ﬁle", "file"]),
        ("x y, z y", '"x y" y', ["x y", "y"]),
    ],
)
def test_case_and_accents_fold_and_highlights_count_characters(store, emit, text, query, highlighted):
    emit("s", user(text))

    assert [marked(hit) for hit in store.search(query)] == [highlighted]


def test_all_terms_must_match_and_quotes_make_a_phrase(store, emit):
    emit("s", user("red fox", uuid="a"), user("fox, red", uuid="b"), user("red foxes", uuid="c"))

    assert found(store, "red fox") == found(store, '"red fox') == ["a", "b"]
    assert found(store, '"red fox"') == found(store, "“red fox”") == ["a"]
    assert [found(store, query) for query in ("", " ", '""', "*", "--", "?!", "\ud800", "\x00", "fo")] == [[]] * 9
    assert found(store, "red", limit=0) == []
    assert len(found(store, "red", limit=10**12)) == 3
    pages = [hit.uuid for offset in range(4) for hit in store.search("red", limit=1, offset=offset)]
    assert sorted(pages) == sorted(hit.uuid for hit in store.search("red"))
    with pytest.raises(ValueError, match="offset must be"):
        store.search("red", offset=-1)


def test_nul_and_sql_are_only_text(store, emit):
    odd = "a\x00'); DROP TABLE logs; --%s {schema} {conditions}"
    emit("s", es.SessionUpdated(tags={odd: odd}, workspace="/%(index)s"), calling(odd, name=odd, uuid="u"))

    assert found(store, odd, tools=[odd, "ls"], tags={odd: odd}, workspace="/%(index)s") == ["u"]
    assert found(store, odd, tags={odd: "a"}) == found(store, "a", roles=odd) == []


def test_a_very_large_record_is_found_by_any_word_and_only_by_its_own_phrases(store, emit):
    emit("s", user(" ".join(f"word{n}" for n in range(120_000)), uuid="distinct"))
    emit("s", user("la " * 40_000 + "di da", uuid="repeated"))

    assert found(store, "word0 word119999") == found(store, '"word119998 word119999"') == ["distinct"]
    assert found(store, '"la la di da"') == ["repeated"]
    assert found(store, '"word119999 word119998"') == found(store, '"da la"') == []
    assert found(store, " ".join(f"word{n}" for n in range(40))) == ["distinct"]


def test_short_records_and_repeated_words_rank_first(store, emit):
    texts = {"long": "fox " + "hay " * 300, "twice": "fox hay fox", "once": "fox hay hay"}
    emit("s", *(user(text, uuid=name) for name, text in texts.items()))

    assert [hit.uuid for hit in store.search("fox")] == ["twice", "once", "long"]
    assert [hit.uuid for hit in store.search("fox", limit=1)] == ["twice"]


def test_what_is_searched_and_what_is_not(store, emit):
    blocks = [
        es.Text(text="w1"),
        es.Thinking(thinking="w2", signature="hidden"),
        es.ToolCall(id="c", name="w3", arguments={"w4": ["one\nw5", 6]}),
        es.Extension(name="w7", data={"k": "w8"}),
        es.Image(data="hidden"),
    ]
    emit(
        "s",
        assistant(blocks, native={"k": "hidden"}),
        es.ToolResult(tool_call_id="c", content=[es.Text(text="w9"), es.Image(data="hidden")]),
        es.ToolResult(tool_call_id="d", content=[{"type": "row", "name": "w10"}]),
        es.Label(text="w11"),
        es.Custom(name="w12", data={"k": "w13"}),
        es.Custom(name="hidden", native="hidden"),
        es.Interrupt(reason="w14", state="hidden"),
        es.ModelChange(from_model="w15", to_model="w16"),
        es.ThinkingLevelChange(to_level="w17"),
        es.StateSaved(key="hidden", value="hidden"),
        es.Usage(model="gpt-4o", request_id="hidden"),
        es.ContextSet(ranges=[]),
    )

    assert [len(store.search(f"w{n}" if n != 6 else "6")) for n in range(1, 18)] == [1] * 17
    assert store.search("hidden") == store.search("gpt") == []


def test_a_hit_describes_its_record(store, emit):
    calls = [es.ToolCall(id=name, name=name, arguments="needle") for name in ("ls", "bash")]
    emit("Chat:1", assistant(calls, uuid="u", ts=NOON, agent_id="sub"))

    (hit,) = store.search("needle", tools="bash")
    assert hit.event == store.session("Chat:1").get("u")
    assert json.loads(json.dumps(hit.to_json())) == {
        "session_id": "Chat:1",
        "uuid": "u",
        "seq": 2,
        "type": "message",
        "ts": "2026-03-02T12:00:00.000000Z",
        "role": "assistant",
        "tool": "bash",
        "agent_id": "sub",
        "score": hit.score,
        "snippet": "ls needle\nbash needle",
        "highlights": [[3, 9], [15, 21]],
    }


def test_a_snippet_shows_where_the_terms_meet(store, emit):
    emit("s", user("alpha " + "déjà 東 vu " * 5000 + "alpha and beta " + "more " * 100))

    (hit,) = store.search("alpha beta")
    assert marked(hit) == ["alpha", "beta"]
    assert hit.snippet[0] == hit.snippet[-1] == "…"
    assert len(hit.snippet) <= 202


def test_filters_come_before_ranking(store, emit, tmp_path):
    emit("noise", *(user("needle needle") for _ in range(300)))
    emit("s", es.SessionUpdated(workspace=str(tmp_path), tags={"customer": "acme"}))
    emit("s", calling("needle", name="grep", uuid="call", ts=NOON))
    emit("s", es.ToolResult(tool_call_id="needle", content="a needle in hay", uuid="result", ts=NOON))

    assert {hit.session_id for hit in store.search("needle", limit=2)} == {"noise"}
    for only in ({"sessions": "s"}, {"tools": ["grep"]}, {"workspace": "."}, {"tags": {"customer": "acme"}}):
        assert found(store, "needle", limit=2, **only) == ["call", "result"]
    assert found(store, "needle", limit=2, until=NOON) == ["call", "result"]
    assert found(store, "needle", limit=2, types="tool_result") == ["result"]
    assert found(store, "needle", limit=2, roles=iter(["assistant", "system"])) == ["call"]
    assert found(store, "needle", sessions=[]) == found(store, "needle", roles=[]) == []
    assert found(store, "needle", tools="\ud800") == found(store, "needle", tags={"customer": "x"}) == []


def test_tags_are_those_that_the_session_has_now(store, emit):
    emit("s", es.SessionUpdated(tags={"tier": "free"}), user("needle", uuid="u"))
    assert found(store, "needle", tags={"tier": "free"}) == ["u"]

    emit("s", es.SessionUpdated(tags={"tier": "paid"}))
    assert found(store, "needle", tags={"tier": "free"}) == []
    assert found(store, "needle", tags={"tier": "paid"}) == ["u"]


def test_times_are_inclusive(store, emit):
    times = {"early": NOON - timedelta(hours=12), "noon": NOON, "late": NOON + timedelta(hours=12, microseconds=-1)}
    emit("s", *(user("x", uuid=name, ts=ts) for name, ts in times.items()), user("x", ts=NOON.replace(year=3)))

    assert found(store, "x", since=date(2026, 3, 2), until="2026-03-02") == ["early", "late", "noon"]
    assert found(store, "x", since=NOON.astimezone(timezone(timedelta(hours=9))), until="2026-03-02T12:00") == ["noon"]
    assert found(store, "x", since="2026-03-02T13:00:00.000001+01:00", until=date.max) == ["late"]
    assert found(store, "x", since="2026-03-03") == []


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"since": "soon"}, "not a date or a time"),
        ({"since": NOON.replace(tzinfo=None)}, "no zone"),
        ({"since": "2026-03-03", "until": NOON}, "Swap them"),
        ({"limit": -1}, "0 or more"),
        ({"types": "tool"}, "tool_result"),
        ({"sessions": "nobody"}, "no session 'nobody'"),
    ],
)
def test_a_wrong_argument_is_named(store, wrong, message):
    with pytest.raises(es.EventSinkError, match=message):
        store.search("x", **wrong)


def test_progress_reaches_its_total(store, emit):
    for name in "abc":
        emit(name, user("x " * 400_000), user("y " * 400_000))
        emit(name, user("z"))
    reports = []

    store.search("z", progress=lambda *report: reports.append(report))
    assert len(reports) >= 3
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1]


PIECES = ["a", "B", "é", "e\u0301", "ß", "ss", "東", "京", "가", "½", "✅", "ﷺ", SHA, "c++", *' \n-_:/#"', " ", "--"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=12).map("".join)
TOOLS, ROLES = st.sampled_from(["ls", "Ls", "é"]), st.sampled_from(["user", "assistant"])
TIMES, TAGS = st.sampled_from([NOON + timedelta(days=n) for n in range(3)]), st.sampled_from([{"k": "1"}, {"k": "2"}])
CALLS = st.lists(st.builds(es.ToolCall, id=st.just("c"), name=TOOLS, arguments=TEXTS), max_size=2)
EVENTS = st.one_of(
    st.builds(user, TEXTS, ts=TIMES),
    st.builds(assistant, CALLS, ts=TIMES),
    st.builds(es.ToolResult, tool_call_id=st.just("d"), content=TEXTS, tool_name=TOOLS, ts=TIMES),
    st.builds(es.SessionUpdated, tags=TAGS, workspace=st.sampled_from(["/a", "/b"])),
)
FILTERS = st.lists(
    st.one_of(
        st.tuples(st.just("sessions"), st.just("s")),
        st.tuples(st.just("types"), st.sets(st.sampled_from(["message", "tool_result"]))),
        st.tuples(st.just("roles"), ROLES),
        st.tuples(st.just("tools"), st.sets(TOOLS)),
        st.tuples(st.just("workspace"), st.just("/a")),
        st.tuples(st.just("tags"), TAGS),
        st.tuples(st.sampled_from(["since", "until"]), st.just(NOON + timedelta(days=1))),
    ),
    max_size=2,
).map(dict)


@pytest.mark.parametrize("index", ["tantivy", "postgres"])
def test_the_index_and_the_scan_find_the_same_hits(request, tmp_path, caplog, index):
    numbers, totals = count(), []
    server = request.getfixturevalue("postgres") if index == "postgres" else None

    @settings(max_examples=settings().max_examples // (5 if server else 1))
    @given(st.lists(st.lists(EVENTS, min_size=2, max_size=8), min_size=2, max_size=3), st.lists(FILTERS, max_size=4))
    def check(batches, filters):
        root = tmp_path / str(next(numbers))
        stores = es.EventStore(server.url() if server else root), es.EventStore(root, fs=MemoryFileSystem())
        for store in stores:
            with es.SessionPersistenceSink(store, strict=True) as sink:
                for name, batch in zip("sts", batches, strict=False):
                    store.search("a")
                    sink.bus.emit(name, *batch)
        texts = [event.text for batch in batches for event in batch if hasattr(event, "text")]
        for query in {"a", "ls", "e", *texts, *(text[1:4] for text in texts), *(f'"{text[:5]}"' for text in texts)}:
            for only in ({}, *filters):
                hits = [[hit.to_json() | {"score": 0} for hit in store.search(query, **only)] for store in stores]
                assert sorted(hits[0], key=str) == sorted(hits[1], key=str)
                assert all(hit["highlights"] for hit in hits[0])
                totals.append(bool(only and hits[0]))

    check()
    assert sum(totals) > (10 if server else 50)
    assert not caplog.records
