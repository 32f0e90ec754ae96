"""Lock files: their removal with a session, beside older processes, and under the rules of Windows."""

import errno
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from helpers import eventually, files_of, user

import eventsink as es
from eventsink.disk.filesystem import LocalFile, LocalFileSystem
from eventsink.disk.lockfile import LockFile, is_held

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file is open elsewhere")
DISK = LocalFileSystem()


@pytest.fixture
def session(store, emit):
    emit("ann", user())
    store.close()
    return store.internals.backend.session("ann")


def mentions(root):
    return [path.name for path in (root / "locks").iterdir() if "ann" in path.name + path.read_text()]


@linux_only
def test_a_deletion_takes_the_id_out_of_the_locks_and_so_does_whoever_looks_later(store, root, session):
    session.folder.waiter_lock.touch()
    with closing(session.mark_tool_running()):
        store.delete("ann")
    assert mentions(root) == []

    session.lease("pooled").release(clean=True)
    assert not session.folder.write_lock.exists()


def test_a_lock_file_that_an_older_process_has_open_stays_the_one_lock(store, session):
    with closing(LockFile(DISK, session.folder.write_lock)) as older:  # it never checks that the file is in place
        store.delete("ann")

        assert older.take()
        with pytest.raises(es.SessionLockedError):
            session.lease("pooled", timeout=0)


@linux_only
@pytest.mark.parametrize("is_made_again", [False, True])
def test_an_older_process_that_opens_the_lock_as_it_goes_gets_no_second_one(store, session, monkeypatch, is_made_again):
    path, replace, opened = session.folder.write_lock, LocalFileSystem.replace, []

    def open_first(fs, source, target):
        if source != path:
            return replace(fs, source, target)
        older = LockFile(DISK, path)
        replace(fs, source, target)
        if is_made_again:
            path.touch()
        return opened.append(older)

    monkeypatch.setattr(LocalFileSystem, "replace", open_first)
    with ThreadPoolExecutor() as threads:
        deletion = threads.submit(store.delete, "ann")
        eventually(lambda: opened)
        wait([deletion], 0.05 if is_made_again else None)
        with closing(opened[0]) as older:
            assert older.take() == older.file.is_at(path) == (not is_made_again)
        assert deletion.result() == ["ann"]


def test_a_waiter_whose_lock_file_is_removed_takes_the_new_one(session):
    holder = session.lease("pooled")
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(session.lease, "pooled")
        eventually(holder.is_wanted)
        session.folder.write_lock.unlink()
        holder.release(clean=True)

        log = waiter.result()
        assert is_held(DISK, session.folder.write_lock)
        log.release(clean=True)


@pytest.fixture
def windows(monkeypatch):
    """filelock's `LockFileEx` keeps other handles from reading byte 0, and an open file cannot be removed."""
    files, locked = {}, set()
    real_open, real_remove = LocalFileSystem.open, LocalFileSystem.remove

    class WindowsFile(LocalFile):
        def try_lock(self):
            return super().try_lock() and not locked.add(self)

        def read(self, offset, size):
            if offset == 0 and any(files[other] == files[self] for other in locked - {self}):
                raise PermissionError(errno.EACCES, "another process has locked a portion of the file")
            return super().read(offset, size)

        def is_open_only_here(self):
            return False

        def close(self):
            locked.discard(self)
            files.pop(self, None)
            super().close()

    def open_file(fs, path, mode):
        file = real_open(fs, path, mode)
        file.__class__, files[file] = WindowsFile, path
        return file

    def remove(fs, path):
        if path in files.values():
            raise PermissionError(errno.EACCES, "the file is being used by another process")
        real_remove(fs, path)

    monkeypatch.setattr(LocalFileSystem, "open", open_file)
    monkeypatch.setattr(LocalFileSystem, "remove", remove)


def test_the_holders_note_is_readable_under_the_lock_of_windows(windows, store, root):
    with es.SessionWriter.create(".", "g", "m", "p", root=root, session_id="s"):
        holder = store.internals.backend.session("s").holder()
        assert (holder.pid, holder.is_alive, store.session("s").meta.status) == (os.getpid(), True, "active")
        with pytest.raises(es.SessionLockedError, match=f"process {os.getpid()}"):
            store.resume("s")
        assert json.loads(files_of(store).write_lock.read_bytes()) == [holder.pid, holder.host, False]  # as ever


def test_windows_removes_the_lock_files_of_a_hidden_id(windows, root, session):
    session.delete()
    session.hide_id()

    assert mentions(root) == []
