"""Fail each file operation of a workload in turn, and cut the power before each."""

import contextlib
import errno
import itertools
import json

import pytest
from helpers import files_of, fs_of, user

import eventsink as es
from eventsink.disk.filesystem import read_file, write_all
from eventsink.session import background
from eventsink.testing import MemoryFileSystem


@pytest.fixture(autouse=True)
def no_background_flush(monkeypatch):
    """It would make the operations differ from run to run."""
    monkeypatch.setattr(background, "_flush_all", lambda: None)


class Workload:
    """Create, append, batch, meta replace, a torn tail, damage and its repair. It notes what was acknowledged."""

    def __init__(self, fs, durability):
        self.fs, self.durability = fs, durability
        self.store = es.EventStore("/data/root", fs=fs)
        self.folder = files_of(self.store)
        self.batches = {
            name: [user(name), es.Usage(model="m", cost_usd=1)] for name in ("first", "victim", "third", "last")
        }
        self.written, self.synced, self.destroyed = [], [], set()

    def run(self):
        for step in (self.create, self.tear, self.reopen, self.damage, self.repair, self.finish):
            with contextlib.suppress(es.EventSinkError):
                step()

    def create(self):
        options = {"root": self.store.internals.backend, "session_id": "s", "durability": self.durability}
        with es.SessionWriter.create(".", "g", "m", "p", **options) as writer:
            self.append(writer, "first", "victim")

    def reopen(self):
        with self.store.resume("s", durability=self.durability) as writer:
            self.append(writer, "third")

    def repair(self):
        self.store.repair("s")

    def finish(self):
        with self.store.resume("s", durability=self.durability) as writer:
            self.append(writer, "last")

    def append(self, writer, *names):
        for name in names:
            writer.write(*self.batches[name])
            self.written.append(name)
            if self.durability == "synced":
                self.synced.append(name)
        writer.flush()
        self.synced = list(self.written)

    def tear(self):
        self.tamper(lambda data: data + b'{"seq":9,"ty')

    def damage(self):
        self.destroyed.add("victim")
        self.tamper(lambda data: data.replace(b"victim", b"victin"))

    def tamper(self, change):
        hook, self.fs.before = self.fs.before, None
        if data := read_file(self.fs, self.folder.log):
            write_all(self.fs.open(self.folder.log, "overwrite"), 0, change(data))
        self.fs.before = hook


def check(fs, workload, promised, destroyed):
    """A new process finds all that was promised, whole batches only, and exact totals after it resends everything."""
    store = es.EventStore("/data/root", fs=fs)
    if "s" in store:
        meta = read_file(fs, workload.folder.meta)
        assert meta is None or json.loads(meta)["id"] == "s"
        assert destroyed or store.session("s").verify().ok
        store.repair("s")
        uuids = {event.uuid for event in store.session("s")}
        for name in workload.batches.keys() - destroyed:
            present = [event.uuid in uuids for event in workload.batches[name]]
            assert all(present) or not (any(present) or name in promised), name
    else:
        assert not promised
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for batch in workload.batches.values():
            sink.bus.emit("s", *batch)
    session = store.session("s")
    assert (session.meta.message_count, session.meta.cost.cost_usd, session.verify().ok) == (4, 4, True)


@pytest.mark.parametrize("durability", ["written", "synced"])
@pytest.mark.parametrize("permanent", [False, True], ids=["once", "from then on"])
def test_any_operation_may_fail(durability, permanent):
    for failing in itertools.count():
        operations = itertools.count()

        def fail(operation, path, failing=failing, operations=operations):
            number = next(operations)
            if number == failing or (permanent and number > failing):
                raise OSError(errno.ENOSPC, "No space left on device")

        workload = Workload(MemoryFileSystem(fail, max_write=400), durability)
        workload.run()
        if next(operations) <= failing:
            break
        check(workload.fs.after_kill(), workload, workload.written, workload.destroyed)
        check(workload.fs.after_power_loss(), workload, workload.synced, workload.destroyed)
    assert failing > 200
    assert workload.synced == list(workload.batches)


@pytest.mark.parametrize("durability", ["written", "synced"])
def test_the_process_may_die_or_the_power_fail_before_any_operation(durability):
    workload, moments = Workload(MemoryFileSystem(max_write=400), durability), []

    def remember(operation, path):
        if operation not in ("read", "stat", "stamp", "is_at"):
            fs, destroyed = workload.fs, set(workload.destroyed)
            moments.append((fs.after_kill(), list(workload.written), destroyed))
            moments.extend((fs.after_power_loss(kept), list(workload.synced), destroyed) for kept in (0, 333))

    workload.fs.before = remember
    workload.run()

    assert workload.synced == list(workload.batches)
    for fs, promised, destroyed in moments:
        check(fs, workload, promised, destroyed)


def test_removing_the_text_is_all_or_nothing_whenever_the_power_fails():
    store, moments = es.EventStore("/root", fs=MemoryFileSystem()), []
    fs = fs_of(store)
    with es.SessionPersistenceSink(store) as sink:
        sink.bus.emit("s", user(), es.Usage(model="m", cost_usd=1))
    fs.before = lambda *_: moments.extend([fs.after_kill(), fs.after_power_loss()])
    store.delete("s", keep_usage=True)

    sessions = [es.EventStore("/root", fs=moment).session("s") for moment in moments]
    assert {(each.meta.message_count, each.meta.cost.cost_usd, each.verify().ok) for each in sessions} == {
        (1, 1, True),
        (0, 1, True),
    }
