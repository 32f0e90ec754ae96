import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from helpers import jsonl, texts

from eventsink import ToolCall, Usage, import_sessions, new_uuid
from eventsink.importers import Importer, Source, Translator, read_database
from eventsink.testing import check_importer

T = 1_790_000_000


class Toy(Translator):
    def translate(self, entry):
        out = self.out
        out.entry(entry.get("id"), entry.get("at"), agent_id=entry.get("lane"), inherited=entry.get("copy", False))
        out.session(name=entry.get("title"))
        if "asked" in entry:
            out.user(entry["asked"])
        if "said" in entry:
            out.assistant(entry["said"] or [ToolCall(id="c1", name="ls")])
            out.usage(entry["id"], Usage(model="gpt-4o", output_tokens=entry["tokens"]))
        if "gave" in entry:
            out.tool_result("c1", entry["gave"], started=entry["at"] - 2)
        if "summary" in entry:
            out.compaction(entry["summary"])
            out.unrecorded(entry["id"], "a compaction")

    def end(self):
        self.out.finish()


TOY = Importer("toy", lambda file: Source("toy", file.path.stem, (file.path,)), Toy.read)
ENTRIES = [
    {"title": "Listing"},
    {"asked": "ok", "at": T},
    {"id": "r1", "said": None, "tokens": 1},
    {"id": "r1", "said": None, "tokens": 7, "gave": "a.py", "at": T + 5},
    {"id": "s", "lane": "helper", "said": "hi", "tokens": 2},
    {"id": "k", "summary": "We listed."},
    {"asked": "ok", "at": T},
]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "toy").mkdir()
    (folder / "s.jsonl").write_bytes(jsonl(*ENTRIES))
    return folder


def test_the_kit_gives_ids_times_lanes_and_natives_and_counts_each_response_once(store, folder):
    (folder / "fork.jsonl").write_bytes(jsonl(*(entry | {"copy": True} for entry in ENTRIES[:5])))

    import_sessions(store, folder, format=TOY)

    session, report = store.session("s"), store.costs()
    assert (session.meta.name, session.meta.program, session.meta.created_at.timestamp()) == ("Listing", "toy", T)
    assert (texts(session.context()), texts(session.context("helper"))) == (["We listed.", "ok"], ["hi"])
    assert [event.native for event in session if event.native_format == "toy"] == ENTRIES
    assert (report.total.requests, report.total.output_tokens, report.inherited.requests) == (3, 9, 0)
    assert not report.complete


@pytest.mark.parametrize("usage_only", [False, True])
def test_a_report_says_that_the_program_does_not_record_a_request(store, folder, usage_only):
    import_sessions(store, folder, format=TOY, usage_only=usage_only)

    assert [(each.cause, each.reason, each.advice) for each in store.costs().unpriced] == [
        (
            "not_recorded",
            "the program does not record the usage of such a request",
            "Only the provider's own records have this cost.",
        )
    ]


def test_an_entry_that_a_translator_cannot_read_costs_only_itself(store, folder):
    (folder / "s.jsonl").write_bytes(jsonl(ENTRIES[1], {"id": "bad", "said": "no tokens"}, ENTRIES[4]))

    report = import_sessions(store, folder, format=TOY)

    assert ([line.line for line in report.bad_lines], store.session("s").meta.message_count) == ([2], 2)


def test_the_check_passes_a_sound_importer_and_names_the_rule_that_another_breaks(folder):
    class Unstable(Toy):
        def translate(self, entry):
            super().translate(entry | {"id": entry.get("id") or new_uuid()})

    check_importer(TOY, folder, {"s": {"output_tokens": 9}})
    with pytest.raises(AssertionError, match="the totals match"):
        check_importer(TOY, folder, {"s": {"output_tokens": 10}})
    with pytest.raises(AssertionError, match="a second import adds nothing"):
        check_importer(replace(TOY, read=Unstable.read), folder, {"s": {}})


def test_an_installed_package_adds_its_importer_and_a_broken_one_stops_no_other(store, cli, folder, tmp_path):
    (info := tmp_path / "site" / "toy-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[eventsink.importers]\nbroken = missing:X\ntoy = toy:TOY\n")
    shutil.copy(__file__, info.parent / "toy.py")
    (info.parent / "helpers.py").write_text("jsonl = texts = None")

    done = cli("import", folder, "--format", "toy", "--json", env={"PYTHONPATH": str(info.parent)})

    assert (json.loads(done.stdout)["imported"], "missing:X" in done.stderr) == (["s"], True)


def test_a_database_is_read_with_its_log_and_without_its_credentials_and_is_left_alone(tmp_path):
    def count(select):
        return select("SELECT count(*) AS n FROM rows")[0]["n"]

    (folder := tmp_path / "data").mkdir()
    with closing(sqlite3.connect(path := folder / "a?.db", isolation_level=None)) as live:
        live.executescript("PRAGMA journal_mode = WAL; CREATE TABLE rows (a); CREATE TABLE keys (a)")
        counts = read_database(
            path, ["rows"], lambda s: [count(s), live.execute("INSERT INTO rows VALUES (1)"), count(s)]
        )
        assert (counts[::2], read_database(path, ["rows"], count)) == ([0, 0], 1)

    assert (read_database(path, ["rows"], count), list(folder.iterdir())) == (1, [path])
    with pytest.raises(OSError, match="prohibited"):
        read_database(path, ["rows"], lambda select: select("SELECT a FROM keys"))
