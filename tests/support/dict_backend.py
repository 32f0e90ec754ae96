"""A backend that has no files and no folder. It shows that the layers above the interface need neither."""

import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from types import SimpleNamespace

from pydantic_core import to_json

from eventsink.errors import SessionLockedError, StorageError
from eventsink.events import Repair
from eventsink.events.codec import to_draft
from eventsink.events.values import format_time
from eventsink.storage.backend import LOCK_TIMEOUT, Holder, LogWriter, StoredSession, existing
from eventsink.storage.chain import START, encode_record, joined_lines
from eventsink.storage.damage import plan_repair
from eventsink.storage.ids import hidden_key, session_key
from eventsink.storage.reader import LogReader, raise_lost_tail
from eventsink.storage.version import Changes, Version

_ticks = count(1)


class DictDocuments(dict):
    def read(self, name):
        return self.get(name)

    def write(self, name, data, *, durable=True):
        self[name] = data

    def remove(self, name):
        self.pop(name, None)

    def names(self, folder=""):
        prefix = folder and f"{folder}/"
        return sorted({name.removeprefix(prefix).partition("/")[0] for name in self if name.startswith(prefix)})

    def version(self, name):
        return Version(len(self[name]), revision=hash(self[name])) if name in self else None

    def location(self, name):
        return f"dict:{name}"


class DictLock:
    def __init__(self, held, name):
        self.held, self.name = held, name

    def take(self):
        return self.held.setdefault(self.name, self) is self

    def close(self):
        if self.held.get(self.name) is self:
            del self.held[self.name]


@dataclass
class DictLog:
    content: bytes = b""
    snapshot: object = None
    identity: int = field(default_factory=lambda: next(_ticks))
    revision: int = 0

    @property
    def size(self):
        return len(self.content)

    def read(self, offset, size):
        return self.content[offset : offset + size]

    def set(self, content):
        self.content, self.revision = content, next(_ticks)


class DictReader(LogReader):
    def __init__(self, session, on_lost_tail=raise_lost_tail):
        log = session.log
        super().__init__(session, log, log.snapshot.head if log.snapshot else START, session.version(), on_lost_tail)


class DictWriter(DictReader, LogWriter):
    def __init__(self, session, lock, kind):
        super().__init__(session)
        self.lock, self.version = lock, None
        self.was_left_unclean, session.last_kind = session.last_kind is not None, kind

    def recover(self, head):
        self.data.set(self.data.content[: head.offset])
        return False

    def append(self, records, *, expect, sync, data=None, state=None):
        if self.size != expect.offset:
            raise StorageError("The log has changed.")
        self.data.set(self.data.content + (data or joined_lines(records)))

    def save_snapshot(self, snapshot):
        self.data.snapshot, self.synced = snapshot, snapshot.head

    def check_lease(self):
        if self.data is not self.session.log:
            raise StorageError("The log has been replaced.")

    def is_wanted(self):
        return self.session.waiters > 0

    def mark_deleted(self, log_id=None):
        self.session.deletions.append((log_id, datetime.now(UTC)))

    def release(self, *, clean):
        if clean:
            self.session.last_kind = None
        self.lock.close()

    def abandon(self):
        pass


class DictSession:
    def __init__(self, backend, session_id):
        self.backend, self.id, self.key = backend, session_id, session_key(session_id)
        self.location = self.log_location = self.meta_location = f"{backend.location}/{self.key}"
        self.log, self.pending, self.deletions, self.copies = DictLog(), DictDocuments(), [], []
        self.maskings = []
        self.locks, self.last_kind, self.waiters, self.is_hidden = {}, None, 0, False

    def exists(self):
        return bool(self.log.content or self.log.snapshot)

    def version(self):
        log = self.log
        return Version(log.size, log.revision, log.identity, 0, hash(log.snapshot)) if self.exists() else None

    @contextmanager
    def read(self, on_lost_tail=raise_lost_tail):
        yield DictReader(existing(self), on_lost_tail)

    def read_bytes(self, offset, size):
        return self.log.read(offset, size)

    def stored_meta(self):
        return self.log.snapshot and self.log.snapshot.meta

    def lease(self, kind, *, timeout=LOCK_TIMEOUT, must_exist=False):
        lock, deadline = DictLock((existing(self) if must_exist else self).locks, "write"), time.monotonic() + timeout
        self.waiters += 1
        try:
            while not lock.take():
                may_wait = kind == "pooled" or (kind == "exclusive" and self.last_kind in (None, "pooled"))
                if not may_wait or time.monotonic() > deadline:
                    raise SessionLockedError(self.id, os.getpid(), "here")
                time.sleep(0.001)
        finally:
            self.waiters -= 1
        return DictWriter(self, lock, kind)

    def holder(self):
        return self.last_kind and Holder(os.getpid(), "here", "write" in self.locks, self.last_kind == "pooled")

    def mark_tool_running(self):
        (lock := DictLock(self.locks, "tool")).take()
        return lock

    def has_tool_running(self):
        return "tool" in self.locks

    @contextmanager
    def maintaining(self):
        log = self.lease("exclusive", must_exist=True)
        try:
            yield log
        finally:
            log.release(clean=not log.was_left_unclean)

    def repair(self, make_snapshot, *, dry_run):
        with self.maintaining() as log:
            damage = plan_repair(log)
            if damage.gaps and not dry_run:
                fields = {"seq": damage.last.seq + 1} | to_draft(Repair(gaps=damage.gaps)).fields
                self.log.set(self.log.content + joined_lines([encode_record(fields, damage.last)]))
                self.log.snapshot = None
                self.log.snapshot = make_snapshot(DictReader(self))
        return damage.gaps

    def rebuild(self, make_snapshot):
        with self.maintaining() as log:
            log.save_snapshot(make_snapshot(log))

    pack = StoredSession.pack

    def delete(self, check=lambda: None):
        with self.maintaining():
            check()
            self.erase(b"")

    def replace(self, make_lines, make_snapshot, *, is_masking=False):
        with self.maintaining() as log:
            self.erase(b"".join(make_lines(log)))
            self.maskings += self.deletions[-1:] if is_masking else []
            self.log.snapshot = make_snapshot(DictReader(self))

    def erase(self, replacement):
        self.deletions.append((self.log.content.partition(b"\n")[0][-66:-2].decode(), datetime.now(UTC)))
        self.log, self.pending, self.copies = DictLog(replacement), DictDocuments(), []

    def is_listed_as_deleted(self):
        return self.deletions and not self.is_hidden

    def hide_id(self):
        self.is_hidden = bool(self.deletions)
        self.backend.sessions[hidden_key(self.key)] = hidden = DictSession(self.backend, self.id)
        hidden.deletions = self.deletions

    def deleted_at(self, log_id=None):
        deletions = [each for each in self.deletions if log_id or each not in self.maskings]
        return next((moment for each, moment in reversed(deletions) if log_id in (None, each)), None)

    def deleted_logs(self):
        return [log_id for log_id, _ in self.deletions if log_id]

    def conflicting_copies(self):
        return list(self.copies)

    def add_conflicting_copy(self, source, shared):
        self.copies.append(copy := DictBackend().session(self.id))
        copy.log.set(source.read_bytes(0, shared.offset))
        return copy

    def set_aside_writes(self):
        return []


class DictBackend:
    location, folder = "dict:", None

    def __init__(self):
        self.documents, self.sessions, self.jobs = DictDocuments(), {}, {}

    def __hash__(self):
        return id(self)

    def is_same_place(self, other):
        return other is self

    def session(self, session_id):
        return self.sessions.setdefault(session_key(session_id), DictSession(self, session_id))

    def session_by_key(self, key):
        return self.sessions.get(key) or self.session(key)

    def keys(self, which="stored"):
        has = SimpleNamespace(
            stored=DictSession.exists, deleted=DictSession.is_listed_as_deleted, pending=lambda s: s.pending
        )
        return sorted(key for key, session in self.sessions.copy().items() if getattr(has, which)(session))

    def tombstones(self, keys=None):
        return {
            key: [to_json({"deleted_at": format_time(moment), "log_id": log_id}) for log_id, moment in each.deletions]
            for key, each in self.sessions.items()
            if each.deletions and not each.is_hidden and (keys is None or key in keys)
        }

    def changes(self, token=None, keys=None, leased=()):
        versions = {key: self.session_by_key(key).version() for key in (self.keys() if keys is None else keys)}
        return Changes({key: version for key, version in versions.items() if version}, keys, token)

    def watch(self):
        return lambda: True

    def forget_changes(self):
        pass

    def has_waiters(self):
        return any(session.waiters for session in self.sessions.copy().values())

    def mark_request_running(self, request_uuid):
        (lock := DictLock(self.jobs, ("request", request_uuid))).take()
        return lock

    def is_request_running(self, request_uuid):
        return ("request", request_uuid) in self.jobs

    def job_lock(self, name):
        return DictLock(self.jobs, name)
