"""Deleting sessions on a disk that has no free space."""

import errno
import os
import shutil
import subprocess
import sys
from textwrap import dedent

import pytest
from helpers import files_of, user

import eventsink as es
from eventsink.testing import MemoryFileSystem

MOUNT = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"']


@pytest.mark.parametrize("has_meta", [True, False])
def test_rm_frees_space_on_a_really_full_disk(root, has_meta):
    root.mkdir()
    if not shutil.which("unshare") or subprocess.run([*MOUNT, root, "true"], capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    code = f"""
        import contextlib, pathlib, shutil
        from eventsink import *
        from eventsink.cli import main
        import sys
        root = pathlib.Path({str(root)!r})
        store = EventStore(root)
        with SessionPersistenceSink(store, strict=True) as sink:
            for name in "ab":
                sink.bus.emit(name, Message(role="user", content="x" * 300_000), Usage(model="m", cost_usd=1))
        store.sessions()
        if not {has_meta}:
            for name in ("meta.json", ".checkpoint"):
                (root / "sessions" / "a" / name).unlink()
        with contextlib.suppress(OSError), open(root / "filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        assert shutil.disk_usage(root).free == 0
        sys.argv = ["eventsink", "--root", str(root), "rm", "a", "--yes"]
        try:
            main()
        except SystemExit as exit:
            assert not exit.code
        assert "a" not in store and store.internals.backend.session("a").deleted_at()
        assert shutil.disk_usage(root).free > 250_000
        store.delete("b", keep_usage=True)
        assert store.costs().total.cost_usd == 1
    """
    done = subprocess.run([*MOUNT, root, sys.executable, "-c", dedent(code)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def full():
    """This store is on a disk where another program takes all space that is freed, so no new file can be written."""
    fs = MemoryFileSystem()
    store = es.EventStore("/root", fs=fs)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", user("secret"), es.Usage(model="m", cost_usd=1))
    moments = []

    def refuse(operation, path):
        moments.extend([fs.after_kill(), fs.after_power_loss()])
        if operation == "write" and path.name != "meta.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fs.before = refuse
    return store, moments


def test_on_a_full_disk_a_session_is_whole_or_has_its_tombstone_at_every_moment(full):
    store, moments = full
    log_id = store.session("s").meta.log_id
    store.delete("s")

    assert "s" not in store
    for each in [store, *(es.EventStore("/root", fs=moment) for moment in moments.copy())]:
        assert each.internals.backend.session("s").deleted_at(log_id) or each.session("s").meta.message_count == 1


def test_keeping_the_usage_on_a_full_disk_changes_nothing_and_says_what_helps(full):
    store, _ = full
    with pytest.raises(es.StorageError, match="no room for the log that replaces it") as raised:
        store.delete("s", keep_usage=True)

    folder = files_of(store)
    assert (raised.value.errno, folder.fs.stamp(folder.new_log)) == (errno.ENOSPC, None)
    assert (store.session("s").meta.message_count, store.internals.backend.session("s").deleted_at()) == (1, None)
