"""A writer finds any uuid without reading the whole log, and never trusts an index that may be wrong."""

import random
import uuid

import pytest
from helpers import files_of, fs_of, user

import eventsink as es
from eventsink.disk.filesystem import read_file, replace_file
from eventsink.storage.files.reader import LogFile
from eventsink.testing import MemoryFileSystem

rng = random.Random(7)


def own(count):
    return [user("x" * 200, uuid=str(uuid.UUID(int=rng.getrandbits(128), version=4))) for _ in range(count)]


def write(store, events):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", *events)
    return events


def assert_none_is_stored_twice(store, events):
    write(store, events)
    assert store.session("s").meta.message_count == len(events)
    assert store.session("s").verify().ok


@pytest.fixture
def store():
    return es.EventStore("/root", fs=MemoryFileSystem())


@pytest.mark.parametrize("history", [own, lambda count: [user("x" * 200) for _ in range(count)]], ids=["own", "ours"])
def test_a_new_writer_appends_an_own_uuid_without_reading_the_log(store, monkeypatch, history):
    write(store, history(3000))
    sizes, read = [], LogFile.read
    monkeypatch.setattr(LogFile, "read", lambda file, offset, size: sizes.append(size) or read(file, offset, size))

    write(store, own(1))

    assert sum(sizes) < 2000


def test_the_table_grows_and_keeps_every_uuid(store):
    events = [event for _ in range(12) for event in write(store, own(130))]

    assert fs_of(store).stamp(files_of(store).uuid_table)[0] > 20 * 1024
    assert_none_is_stored_twice(store, events)


@pytest.mark.parametrize("fault", ["missing", "older", "cut", "flipped"])
def test_a_table_that_cannot_be_trusted_is_made_again(store, fault):
    fs, path = fs_of(store), files_of(store).uuid_table
    events = write(store, own(1000))
    older = read_file(fs, path)
    events += write(store, own(200))
    data = read_file(fs, path)
    if fault == "missing":
        fs.remove(path)
    else:
        flipped = data[:5000].replace(data[3090:3094], b"oops") + data[5000:]
        replace_file(fs, path, {"older": older, "cut": data[:3000], "flipped": flipped}[fault])

    assert_none_is_stored_twice(store, events)
    assert_none_is_stored_twice(store, events + write(store, own(200)))


@pytest.mark.parametrize("kept", [0, 700, 10**6])
def test_a_power_cut_leaves_no_uuid_out(store, kept):
    events = write(store, own(1000)) + write(store, own(200))

    assert_none_is_stored_twice(es.EventStore("/root", fs=fs_of(store).after_power_loss(kept)), events)
