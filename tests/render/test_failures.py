"""Every view says why a run failed, and counts a lost request as the cost report does."""

from decimal import Decimal

import pyarrow.parquet
import pytest
from helpers import calling, eventually, user

from eventsink import Audit, RunRecorder, ToolResult, export_parquet, export_session
from eventsink.transcript.reading import open_transcript


@pytest.fixture
def views(store, cli, tmp_path):
    def draw():
        store.close()
        for name in ("html", "markdown"):
            export_session(store, "s", name, tmp_path / name, overwrite=True)
        return [cli("show", "s").stdout, *((tmp_path / name).read_text() for name in ("html", "markdown"))]

    return draw


def test_the_errors_of_a_tool_a_request_and_a_run_are_shown_and_found(store, views):
    with (recorder := RunRecorder("s", store)).step() as step:
        step.add(
            user(), calling("c1"), ToolResult(tool_call_id="c1", content="Sorry", audit=Audit(error="vault sealed"))
        )
        request = step.start_request("gpt-4o", instructions="Speak like a pirate")
    request.progress("Ahoy there")
    with recorder.step() as step:
        step.fail_request(request, TimeoutError("stream stalled"))
        step.finish(RuntimeError("gave up"))

    said = ["vault sealed", "Ahoy there", "TimeoutError: stream stalled", "RuntimeError: gave up"]
    for view in views():
        assert [text for text in said if text not in view] == []
        assert "pirate" not in view
    assert [len(store.search(f'"{text}"')) for text in (*said, "pirate")] == [1] * 5


@pytest.mark.parametrize("max_kept", [0, 1000])
def test_a_lost_request_is_in_every_view_before_it_is_settled(
    store, cli, spawn, views, tmp_path, monkeypatch, max_kept
):
    monkeypatch.setattr("eventsink.transcript.reading._MAX_KEPT_RECORDS", max_kept)
    child = spawn("""
        with RunRecorder("s", store).step() as step:
            step.add(Message(role="user", content="hi"))
            request = step.start_request("gpt-4o")
        request.progress("Ahoy there", Usage(input_tokens=100_000))
        sys.stdin.read()
    """)
    eventually(lambda: "s" in store and "request_progress" in store.session("s").meta.event_counts)
    child.kill()
    child.wait()

    for view in views():
        assert [text for text in ("was lost", "Ahoy there", "$0.25") if text not in view] == []
    assert "$0.25" in cli("ls").stdout
    export_parquet(store, tmp_path / "tables")
    with open_transcript(store.internals.backend.session("s")) as transcript:
        turn = transcript.turns[-1]
    assert turn.cost == store.session("s").explain_cost().total == store.costs().total
    assert pyarrow.parquet.read_table(tmp_path / "tables" / "usage.parquet")["cost_usd"].to_pylist() == [
        Decimal("0.25")
    ]
