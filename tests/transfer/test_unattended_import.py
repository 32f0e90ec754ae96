"""A watching import looks only at what has changed, and one that is unattended undoes no earlier choice."""

import shutil
from functools import partial
from pathlib import Path

import pytest
from claude_code_files import OTHER, SESSION, Transcript, chat
from helpers import SAMPLES, log_path, needs_samples

from eventsink import EventStore, import_sessions, redact_secrets
from eventsink.events.redaction import MASK
from eventsink.formats import format_named
from eventsink.transfer.file_changes import FileChanges
from eventsink.transfer.importing import run_import
from eventsink.transfer.places import SearchPlace, places_to_search
from eventsink.transfer.request import ImportRequest
from eventsink.transfer.watching import ImportWatch
from eventsink.transfer.withheld_text import note_withheld, noted_among

USAGE, MASKED = {"usage_only": True}, {"redact": redact_secrets}


def unattended(store, **options):
    return run_import(store, ImportRequest("claude", **options), ImportWatch(unattended=True))


def counts(store):
    meta = store.session(SESSION).meta
    return meta.message_count, meta.cost.requests


@pytest.mark.parametrize(
    ("earlier", "now", "messages"),
    [
        ([{}], {}, 4),
        ([USAGE], {}, 0),
        ([USAGE], MASKED, 0),
        ([MASKED], {}, 2),
        ([MASKED], MASKED, 4),
        ([{}, USAGE], MASKED, 2),
        ([USAGE, {}], {}, 4),
    ],
)
def test_text_that_was_withheld_stays_out_until_a_person_imports_it(store, earlier, now, messages):
    for options in earlier:
        import_sessions(store, chat().write(), **options)
    assert unattended(store, **now).events == 0
    chat(turns=2).write()

    unattended(store, **now)
    assert counts(store) == (messages, 2)

    import_sessions(store, "claude")
    assert counts(store) == (4, 2)


def test_two_imports_at_once_keep_both_their_notes(store, monkeypatch):
    documents = store.internals.backend.documents
    note = partial(note_withheld, documents, usage_only=False, is_masked=True, may_clear=True)
    note(["earlier"])

    def write_after_another_import(self, *arguments):
        monkeypatch.undo()
        note(["other"])
        self.write(*arguments)

    monkeypatch.setattr(type(documents), "write", write_after_another_import)
    note(["own"])

    assert noted_among(documents, ["earlier", "other", "own", "never"]) == {"earlier", "other", "own"}


@pytest.mark.parametrize(
    ("words", "options", "messages"), [("sk-ant-api03-" + "aB3x" * 23, MASKED, 2), ("hi", USAGE, 0), (MASK, {}, 3)]
)
def test_without_a_note_the_log_shows_whether_text_was_withheld(store, root, words, options, messages):
    transcript = Transcript()
    transcript.user(words)
    transcript.reply("m1", "yes")
    import_sessions(store, transcript.write(), **options)
    shutil.rmtree(Path(root, "withheld-text"), ignore_errors=True)
    transcript.reply("m2", "more")
    transcript.write()

    unattended(store)

    assert counts(store) == (messages, 2)


def test_a_deleted_session_stays_deleted_though_it_goes_on(store):
    import_sessions(store, (transcript := chat()).write())
    store.delete(SESSION)
    transcript.user("later", timestamp="2099-01-01T00:00:00.000Z")
    transcript.write()

    assert (unattended(store).withheld, SESSION in store) == ([SESSION], False)


def test_a_round_looks_only_at_the_sessions_of_changed_files(store):
    chat().write(), chat(OTHER).write()
    importing = partial(run_import, store, ImportRequest("claude"), watch := ImportWatch())
    importing()
    subagent = Transcript(agent="a1", start=10)
    subagent.reply("m9", "found it")
    chat(OTHER, turns=2).write()

    watch.changed = {subagent.write().resolve(), Path("claude/gone.jsonl").resolve()}
    report = importing()

    assert (report.imported, report.unchanged, counts(store)[1]) == ([SESSION], [], 2)
    assert importing().imported == [OTHER]


@needs_samples
@pytest.mark.parametrize("program", ["claude-code", "codex", "coding-agents"])
def test_changed_files_give_the_sources_that_a_whole_search_does(store, program):
    folder = Path(shutil.copytree(SAMPLES / program, program)).resolve()
    places, watch = places_to_search(folder, [], store.internals.backend), ImportWatch()
    whole = {id_: list(each) for id_, each in watch.search(places, None, may_be_empty=False)[0].by_session.items()}
    for session_id, sources in whole.items():
        watch.changed = {[path for path in sources[-1].files if path.exists()][-1]}
        found, due = watch.search(places, None, may_be_empty=False)
        assert session_id in due
        assert {id_: list(each) for id_, each in found.by_session.items()} == whole


def test_changes_to_a_folder_and_a_database_are_reported_but_not_the_stores_own(tmp_path):
    (own := tmp_path / "agent" / "root").mkdir(parents=True)
    (database := tmp_path / "state.db").touch()
    places = [SearchPlace(each, [format_named("openclaw")], True) for each in (own.parent, database)]
    rounds = iter(FileChanges(lambda: places, own))
    assert next(rounds) is None

    for path in own / "events.jsonl", own.parent / "debug.log", own.parent / "a.sqlite-wal":
        path.write_text("{}")
    assert next(rounds) == {own.parent / "a.sqlite"}
    Path(f"{database}-wal").write_text("more")
    assert next(rounds) == {database}
    rounds.close()


@pytest.mark.files
@pytest.mark.parametrize("kept", [None, 0, 50, 4096], ids=["no log", "empty", "part of a line", "part of a batch"])
def test_a_session_whose_first_write_was_cut_gains_its_text(store, tmp_path, kept):
    with EventStore(tmp_path / "whole") as whole:
        import_sessions(whole, chat(turns=40).write())
    (log := log_path(store, SESSION)).parent.mkdir(parents=True)
    if kept is not None:
        log.write_bytes(log_path(whole, SESSION).read_bytes()[:kept])

    unattended(store)

    assert counts(store) == (80, 40)


def test_a_first_write_that_is_interrupted_leaves_no_damage_and_the_text_comes_later(store, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = chat(turns=40).write()
    with monkeypatch.context() as patch:
        patch.setattr("eventsink.session.engine.encode_record", interrupt)
        with pytest.raises(KeyboardInterrupt):
            import_sessions(store, path)
    assert SESSION not in store

    unattended(store)

    assert counts(store) == (80, 40)
