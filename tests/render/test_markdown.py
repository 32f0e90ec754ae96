import re
from datetime import UTC, datetime, timedelta

import pytest
from helpers import SAMPLES, assistant, log_path, needs_samples, user
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import eventsink as es
from eventsink.render.markdown import transcript_markdown
from eventsink.render.markdown_text import fenced, joined, quoted, rewritten, verbatim
from eventsink.render.text import printable
from eventsink.transcript.reading import open_transcript

HOST = MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"])
HOST.validateLink = lambda url: True  # a host that would make a link of anything
LIVE = {"html_block", "html_inline", "image", "link_open"}

# These are only ever parsed. Nothing here is opened or fetched.
HOSTILE = [
    "<script>alert(1)</script>",
    "<img src=x onerror=alert(1)>",
    "![pixel](http://127.0.0.1/p.png)",
    "[click](javascript:alert(1))",
    "<javascript:alert(1)>",
    "[a]: javascript:alert(1)\n\n[a] ![a]",
    "\x1b[2J\x1b]8;;x\x07\x9b\u202e &#27; [t](x '&#x202e;&#10;# t')",
    "```\nunclosed",
    "~~~~\nunclosed",
    "````\n```\n<b>\n````\n<b>",
    "<!-- unclosed",
    "a\r<b>\r\n# Turn 9\n===",
    "- a\n\n  2. ```\n     <b>",
    "| a |\n|---|\n| `x|<b>` |",
    "http://127.0.0.1/`<b>` http://127.0.0.1/\\<b> `![a](b)`",
    "```mermaid\ngraph\n```",
    ">" * 40 + " deep",
]
PIECES = [*HOSTILE, *"`*_~|<>[]()!#-+=:&$\\ \t\n\r", "\n\n", "```", "    ", "1. ", "2) ", "- ", "> ", "**", "\n---\n"]
PIECES += ["\n|-|-|\n", "\n  ", "](x)", "<b>", "\xa0", "word", "é"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=14).map("".join)


def at(second):
    return datetime(2026, 12, 25, tzinfo=UTC) + timedelta(seconds=second)


def markdown(store, session_id="s"):
    with open_transcript(store.internals.backend.session(session_id)) as transcript:
        return "".join(transcript_markdown(transcript))


def flat(document):
    return [each for token in HOST.parse(document) for each in (token, *(token.children or ()))]


def headings(document):
    tokens = HOST.parse(document)
    return [(one.tag, one.level, tokens[i + 1].content) for i, one in enumerate(tokens) if one.type == "heading_open"]


def shown(document):
    return "".join(token.content for token in flat(document) if token.type in ("text", "code_inline", "fence"))


def assert_inert(document):
    tokens = flat(document)
    assert not LIVE & {token.type for token in tokens}
    assert printable(document) == document
    assert printable(shown(document)) == shown(document)
    assert "mermaid" not in {token.info for token in tokens}
    # Whatever a host takes for a code span or a bare address, there is nothing for it to uncover.
    assert not [token.content for token in tokens if token.type == "inline" and re.search(r"<\S|\]\(", token.content)]


def everywhere(text):
    call = es.ToolCall(id="c", name=text, arguments={text: text, "nested": [text]})
    return [
        es.SessionUpdated(name=text, workspace=text, tags={"k": text}, parent_session_id=text),
        user(text),
        assistant(
            [es.Thinking(thinking=text), es.Text(text=text), es.Image(url=text, media_type=text), call], model=text
        ),
        es.Usage(model=text, cost_usd=1),
        user(text, agent_id="sub", agent=text),
        assistant(text, agent_id="sub"),
        es.Approval(tool_call_id="c", decision="approved", by=text, reason=text),
        es.ToolResult(tool_call_id="c", content=text, audit=es.Audit(error=f"{text}!")),
        es.Message(role=text, content=[es.Extension(name=text, data=text)]),
        es.Label(text=text),
        es.Custom(name=text, data=text),
        es.Interrupt(reason=text),
        user("The last prompt"),
        assistant("The last word"),
    ]


def test_a_transcript_has_turns_calls_subagents_and_costs(store, emit):
    call = es.ToolCall(id="c", name="bash", arguments={"command": "ls", "script": "a\nb"})
    reply = assistant([es.Thinking(thinking="Look first."), es.Text(text="On **it**."), call], ts=at(1), model="m")
    audit = es.Audit(started_at=at(1), finished_at=at(3))
    emit("s", es.SessionStarted(name="Tidy up", ts=at(0)), user("List __all__", ts=at(0)), reply)
    emit("s", es.Usage(model="m", cost_usd="0.5", message_uuid=reply.uuid, ts=at(1)))
    emit("s", assistant("Found it", agent_id="a", agent="scout", ts=at(2)))
    emit("s", es.Usage(model="m", cost_usd="0.25", agent_id="a", ts=at(2)))
    emit("s", es.ToolResult(tool_call_id="c", content="no such file", is_error=True, audit=audit, ts=at(3)))
    emit("s", es.CompactionBoundary(compacted_count=3, ts=at(4)), user("Again", ts=at(5)))
    emit("s", es.Usage(model="mine", input_tokens=1, ts=at(6)), es.Interrupt(reason="Ctrl-C", ts=at(7)))
    document = markdown(store)

    assert [(level, title) for _, level, title in headings(document)] == [
        (0, "Tidy up"),
        (0, "Turn 1"),
        (0, "User"),
        (0, "Assistant · m · $0.5000"),
        (0, "Tool `bash` · **error** · 2.0 s"),
        (1, "Subagent `scout` · $0.2500"),
        (1, "Assistant"),
        (0, "Context compacted: 3 messages summarised"),
        (0, "Turn 2"),
        (0, "User"),
        (0, "Interrupted: Ctrl-C"),
    ]
    assert "| 1 | List \\_\\_all\\_\\_ | 1 (1 failed) | 3.0 s | $0.7500 |\n| 2 | Again |  |  | unpriced |" in document
    assert "- **Cost:** $0.7500+ · 3 requests · 1 without a price" in document
    assert "**Verified:** the hash chain holds over 11 records." in document
    assert "> *Thinking*\n>\n> Look first.\n\nOn **it**." in document
    assert "- `command`: `ls`\n\n`script`:\n\n```\na\nb\n```" in document
    assert "Result:\n\n```\nno such file\n```" in document


def test_the_blocks_of_one_response_share_a_heading(store, emit):
    first, second = (assistant([es.ToolCall(id=name, name=name)]) for name in "ab")
    emit("s", user(), assistant("Looking"), first, second, es.ToolResult(tool_call_id="a"), assistant("Done"))

    titles = [title.split(" · about")[0] for _, _, title in headings(markdown(store))[3:]]
    assert titles == ["Assistant", "Tool `a` · ok", "Tool `b` · **unanswered**", "Assistant"]


def test_a_session_without_messages_says_so(store, emit):
    emit("s", es.SessionStarted())

    assert markdown(store).endswith("This session has no messages.\n")


def test_the_command_writes_what_damage_has_left_and_says_so(store, emit, sink, cli, tmp_path):
    emit("s", user("before"))
    emit("s", assistant("tampered"))
    emit("s", user("after"))
    sink.close()
    store.close()
    cli("export", "s", "--format", "markdown", "-o", "whole.md")
    assert (tmp_path / "whole.md").read_text() == markdown(store)

    log_path(store).write_bytes(log_path(store).read_bytes().replace(b"tampered", b"TAMPERED"))
    document = markdown(store)
    assert "**Verification failed:**" in document
    assert "- Damage at line 3: " in document
    assert "after" in document
    assert str(tmp_path) not in document


@pytest.mark.parametrize(
    "text",
    [
        "Use *this*, **that** and `a_b*c` in snake_case, if a < b & c.",
        "- one\n  - two\n- three",
        "9. nine\n10. ten\n\n    ```python\n    x = '<b>'\n\n    y\n    ```",
        "> quoted\n>\n> twice",
        "| a | b |\n| :-- | --: |\n| `x\\|y` | 2 |",
    ],
)
def test_a_models_harmless_markdown_is_kept(text):
    assert rewritten(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("## Plan", "**Plan**"),
        ("See [the docs](docs/a.md).", "See the docs (`docs/a.md`)."),
        ("A `List<int>`", "A List&lt;int>"),
        ("| a |\n|---|\n| kept | too |", "```\n| a |\n|---|\n| kept | too |\n```"),
        ("```mermaid\ngraph\n```", "`mermaid`\n\n```\ngraph\n```"),
        ("```py\nunclosed", "```py\nunclosed\n```"),
    ],
)
def test_the_rest_is_reworded_and_loses_nothing(text, expected):
    assert rewritten(text) == expected


def test_hostile_text_is_inert_in_every_field_and_leaves_the_outline_alone(store, emit):
    emit("s", *everywhere("plain"))
    outline = [heading[:2] for heading in headings(markdown(store))]

    for number, text in enumerate(HOSTILE):
        emit(f"s{number}", *everywhere(text))
        document = markdown(store, f"s{number}")
        assert_inert(document)
        assert [heading[:2] for heading in headings(document)] == outline
        assert HOST.render(document).endswith("<h3>Assistant</h3>\n<p>The last word</p>\n")


def test_the_host_in_these_tests_would_run_the_same_text_unescaped():
    assert {token.type for text in HOSTILE for token in flat(text)} >= LIVE


@settings(max_examples=settings().max_examples * 10)
@given(texts, st.sampled_from([rewritten, verbatim, fenced]), st.integers(0, 9))
def test_no_text_leaves_its_place(text, convert, depth):
    document = joined(["# Before", convert(text), "# After"])
    for _ in range(depth):
        document = quoted(document)

    assert_inert(document)
    assert headings(document) == [("h1", depth, "Before"), ("h1", depth, "After")]
    assert shown(document).count("word") == text.count("word")


@settings(max_examples=settings().max_examples * 5)
@given(texts)
def test_prompts_and_results_read_back_as_they_were_written(text):
    assert "".join(shown(verbatim(text)).split()) == "".join(printable(text).split())
    assert shown(quoted(fenced(text))) == printable(text).removesuffix("\n") + "\n"


@needs_samples
@pytest.mark.parametrize("source", ["claude-code", "codex", "published"])
def test_real_transcripts_are_inert_and_keep_every_turn(store, source):
    es.import_sessions(store, [SAMPLES / source])

    assert store.sessions()
    for meta in store.sessions():
        document = markdown(store, meta.id)
        assert_inert(document)
        assert sum(tag == "h2" and title.startswith("Turn") for tag, _, title in headings(document)) == meta.turn_count
