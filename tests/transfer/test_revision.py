"""A newer version of an importer corrects what an older one counted."""

import pytest
from helpers import jsonl

from eventsink import Usage, import_sessions
from eventsink.events import StateSaved
from eventsink.events.codec import to_draft
from eventsink.importers import Importer, Source, Translator

LINES = [
    {"id": name, "time": 1700000000 + n, "tokens": 100} for n, name in enumerate(("kept", "lowered", "void", "missed"))
]
COUNTED = {1: {"kept": 100, "lowered": 100, "void": 100}, 2: {"kept": 100, "lowered": 30, "missed": 5}}


@pytest.fixture
def run(store, tmp_path):
    """Imports a file with one version of an importer, and gives the session's requests and output tokens."""

    def run(version, data=jsonl(*LINES), counted=None, session="s", **options):  # noqa: B008
        class Parrot(Translator):
            def translate(self, entry):
                self.out.entry(entry["id"], entry["time"])
                self.out.assistant("Hello")
                if tokens := (counted or COUNTED[version]).get(entry["id"]):
                    self.out.usage(entry["id"], Usage(model="gpt-4o", output_tokens=tokens))

        (path := tmp_path / "s.jsonl").write_bytes(data)
        (store.root / "cache/imported.json").unlink(missing_ok=True)
        parrot = Importer("parrot", lambda file: Source("parrot", session, (file.path,)), Parrot.read, version=version)
        import_sessions(store, path, format=parrot, **options)
        cost = store.session(session).meta.cost
        assert cost.cost_usd * 100_000 == cost.output_tokens
        return cost.requests, cost.output_tokens

    return run


@pytest.mark.parametrize("usage_only", [False, True])
def test_it_lowers_voids_and_adds_once(run, store, usage_only):
    assert run(1, usage_only=usage_only) == (3, 300)
    assert run(2, usage_only=usage_only) == (3, 135)
    head = store.session("s").meta.head

    assert run(2, counted={"kept": 1}, usage_only=usage_only) == (3, 135)
    assert store.session("s").meta.head == head
    assert run(3, counted={"kept": 1}, usage_only=usage_only) == (1, 1)


@pytest.mark.parametrize("usage_only", [False, True])
@pytest.mark.parametrize("copy", [jsonl(*LINES[:2]), jsonl(*LINES[1:3]), jsonl(*LINES[:3]) + b"{torn\n"])
def test_it_waits_for_a_whole_copy(run, copy, usage_only):
    run(1, usage_only=usage_only)

    assert run(2, copy, usage_only=usage_only) == (3, 300)
    assert run(2, usage_only=usage_only) == (3, 135)


def test_what_an_older_version_miscounts_later_is_voided_and_stays_so(run):
    older = {"kept": 100, "void": 100}
    run(2, jsonl(LINES[0]))
    assert run(1, counted=older) == (2, 200)

    assert run(2) == run(1, counted=older) == (3, 135)


def test_an_older_version_takes_nothing_back(run):
    run(3, counted=COUNTED[2])

    assert run(2, counted={"kept": 1}) == (3, 135)


def test_a_response_that_another_session_pays_for_is_left_alone(run):
    run(1, session="a")
    assert run(1, session="b") == (0, 0)

    assert run(2, session="b", counted={"lowered": 30}) == (0, 0)


def test_usage_that_was_kept_after_a_deletion_is_left_alone(run, store):
    run(1)
    store.delete("s", keep_usage=True)

    assert run(2) == (3, 300)


def test_a_session_that_was_recorded_live_is_left_alone(run, store):
    run(1)
    with store.internals.writers.borrow("s") as engine:
        engine.write([to_draft(StateSaved(namespace="claude-agent-sdk", key="session_id", value="s"))])

    run(2, counted={"kept": 1})
    assert store.session("s").meta.cost.output_tokens == 300
