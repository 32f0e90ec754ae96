"""A lease is a row that its process renews. It expires by the server's clock, so no host's clock matters.

Leases do here what file locks do in a folder: they keep writers apart, and show that a tool, request or job is running.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from eventsink.errors import EventSinkError, StorageError, StorageUnavailableError
from eventsink.postgres.database import WITHOUT_SYNC, Database, Parameters
from eventsink.postgres.notifications import Listener, Reminder, channel
from eventsink.postgres.text import escaped
from eventsink.session import background
from eventsink.storage.backend import Holder

_RENEWALS_PER_TERM = 4
_NOTIFY_SECONDS, _RETRY_SECONDS, _WAITER_POLL_SECONDS = 0.025, 0.25, 0.05

# Nobody could renew while the server was down, so each lease gets a new term when it starts.
_IS_ALIVE = "(l.token IS NOT NULL AND greatest(l.renewed, pg_postmaster_start_time()) + l.term > now())"

# This is a `WITH` query, so that a session's lease can be taken together with its log.
TAKEN = f"""taken AS (
    INSERT INTO {{schema}}.leases AS l (name, token, pid, host, is_pooled, term)
    SELECT %(name)s, %(token)s, %(pid)s, %(host)s, %(is_pooled)s, %(term)s * interval '1 second' WHERE {WITHOUT_SYNC}
    ON CONFLICT (name) DO UPDATE SET
        token = excluded.token, pid = excluded.pid, host = excluded.host, is_pooled = excluded.is_pooled,
        term = excluded.term, renewed = now(), waiter = NULL, waiter_until = '-infinity',
        was_left_unclean = CASE WHEN l.token = excluded.token THEN l.was_left_unclean ELSE l.pid IS NOT NULL END
    WHERE l.token = excluded.token OR NOT {_IS_ALIVE} AND (l.waiter = %(process)s OR l.waiter_until < now())
    RETURNING was_left_unclean)"""
_TAKE = f"WITH {TAKEN} SELECT * FROM taken"

_RELEASE = f"""
    WITH own AS (
        SELECT name, waiter_until < now() AND %(clean)s AS is_over FROM {{schema}}.leases
        WHERE name = %(name)s AND token = %(token)s AND {WITHOUT_SYNC} FOR UPDATE
    ), removed AS (
        DELETE FROM {{schema}}.leases WHERE name IN (SELECT name FROM own WHERE is_over)
    ), vacated AS (
        UPDATE {{schema}}.leases SET token = NULL, pid = CASE WHEN NOT %(clean)s THEN pid END
        WHERE name IN (SELECT name FROM own WHERE NOT is_over)
    ), emptied AS (
        DELETE FROM {{schema}}.logs WHERE key = %(key)s AND fence = %(token)s AND size = 0 AND snapshot = 0
        AND EXISTS (SELECT FROM own)
    )
    UPDATE {{schema}}.logs SET fence = NULL, released = pg_current_xact_id()
    WHERE key = %(key)s AND fence = %(token)s AND (size > 0 OR snapshot > 0) AND EXISTS (SELECT FROM own)"""

_OWN = "name = ANY (%(names)s::text[]) AND token = ANY (%(tokens)s::bigint[])"
_RENEW = f"UPDATE {{schema}}.leases SET renewed = now() WHERE {_OWN} AND {WITHOUT_SYNC} RETURNING token"
_WANTED = f"SELECT token FROM {{schema}}.leases WHERE {_OWN} AND waiter_until > now()"
_HOLDER = f"SELECT pid, host, {_IS_ALIVE}, is_pooled, token FROM {{schema}}.leases l WHERE name = %(name)s"
_QUEUE = f"""
    UPDATE {{schema}}.leases SET waiter = %(process)s, waiter_until = now() + interval '1 second'
    WHERE name = %(name)s AND (waiter = %(process)s OR waiter_until < now()) AND {WITHOUT_SYNC}
    RETURNING CASE WHEN %(tell)s THEN pg_notify(%(channel)s, '')::text END"""
_LEAVE_QUEUE = """
    UPDATE {schema}.leases SET waiter_until = '-infinity' WHERE name = %(name)s AND waiter = %(process)s"""


def random_number() -> int:
    return secrets.randbits(62) | 1 << 62


def request_mark(request_uuid: str) -> str:
    """Return the name of a running request's mark, which the view `lost_requests` makes in the same way."""
    return f"request {hashlib.sha256(escaped(request_uuid).encode(errors='replace')).hexdigest()}"


class Lease:
    """A lease implements `Lock`. That of a log has the log's `key`. One that nothing refers to is left to expire."""

    def __init__(self, keeper: LeaseKeeper, name: str, *, key: str = "", is_pooled: bool = False) -> None:
        self.name, self.key, self.token, self.is_pooled = name, key, random_number(), is_pooled
        self.valid_until = 0.0  # by this process's clock, and never later than by the server's
        self._keeper = keeper

    def take(self) -> bool:
        return bool(self._keeper.take(self))

    def close(self) -> None:
        self._keeper.release(self)


class RunningMark(Lease):
    """A mark shows that work is running. Closing it does not wait for the server, so an event loop may do that."""

    def close(self) -> None:
        self._keeper.release(self, wait=False)


class LeaseKeeper:
    """A keeper takes, renews and releases one process's leases in one store, and tells followers of its writes.

    Its thread runs while it has any lease. A release that fails is tried again until the lease has expired anyway.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._urgent = database, Database(database.address, is_urgent=True)
        self._term = database.address.lease_seconds
        self._may_be_wanted = Reminder(Listener(database, "wanted"), _WAITER_POLL_SECONDS)
        self._start_empty()
        background.after_fork(self._start_empty)
        background.at_exit(self._finish)

    def _start_empty(self) -> None:
        self._identity = {"process": random_number(), "pid": os.getpid(), "host": socket.gethostname()}
        self._held: WeakValueDictionary[int, Lease] = WeakValueDictionary()
        self._unreleased: dict[int, tuple[str, str, bool, float]] = {}  # name, key, clean, and when to give up
        self._wanted: set[int] = set()
        self._mutex, self._wake = threading.Lock(), threading.Event()
        self._is_running = self._has_changes = False

    def take(self, lease: Lease, statement: str = _TAKE, parameters: Parameters | None = None) -> Any:
        """Take a lease with a statement that has `TAKEN`. Returns its row, or None if the lease is another's."""
        for token, (name, *_) in self._unreleased.copy().items():
            if name == lease.name:
                self._send_release(self._database, token)
        asked_at = time.monotonic()
        own = {"name": lease.name, "token": lease.token, "is_pooled": lease.is_pooled, "term": self._term}
        try:
            rows = self._database.run(statement, {**self._identity, **own, **(parameters or {})})
        except StorageUnavailableError:
            if lease.token not in self._held:  # the server may have granted it
                self._release_later(lease, clean=True)
            raise
        if rows:
            lease.valid_until, self._held[lease.token] = asked_at + self._term, lease
            self._keep_running()
        return rows[0] if rows else None

    def mark(self, name: str) -> RunningMark:
        """Return a mark that is taken. If the server is away, it is taken as soon as that is back."""
        mark = RunningMark(self, name)
        self._held[mark.token] = mark
        self._keep_running()
        with suppress(StorageUnavailableError):
            mark.take()
        return mark

    def release(self, lease: Lease, *, clean: bool = True, wait: bool = True) -> None:
        if self._held.pop(lease.token, None):
            lease.valid_until = 0.0
            self._release_later(lease, clean=clean, wake=not wait)
            if wait or background.is_exiting():
                with suppress(StorageError):
                    self._send_release(self._database, lease.token)
                    self._notify(self._database)

    def send_releases(self) -> None:
        """Send now the releases that are waiting for the keeper's thread."""
        with suppress(StorageError):
            for token in list(self._unreleased):
                self._send_release(self._database, token)

    def holds(self, lease: Lease) -> bool:
        """Return whether a lease is being renewed. One that has become garbage is not, even before it is finalized."""
        return lease.token in self._held

    def holder(self, name: str) -> Holder | None:
        """Return who has a lease or left it unclean."""
        for pid, host, is_alive, is_pooled, token in self._database.run(_HOLDER, {"name": name}):
            released = self._unreleased.get(token)
            if pid is not None and not (released and released[2]):
                return Holder(pid, host, is_alive and not released, is_pooled)
        return None

    def is_running(self, name: str) -> bool:
        if any(lease.name == name for lease in self._leases()):
            return True
        holder = self.holder(name)
        return bool(holder and holder.is_alive)

    def queue(self, lease: Lease, *, tell: bool) -> bool:
        """Ask for the next turn during the next second, and return whether this process has it."""
        asking = {"name": lease.name, "tell": tell, "channel": channel(self._database, "wanted")}
        return bool(self._database.run(_QUEUE, self._identity | asking))

    def leave_queue(self, lease: Lease) -> None:
        self._database.run(_LEAVE_QUEUE, self._identity | {"name": lease.name})

    def wanted(self) -> set[int]:
        """Return the tokens of this process's leases that another writer is waiting for."""
        if (leases := [each for each in self._leases() if each.key]) and self._may_be_wanted():
            self._wanted = {token for (token,) in self._urgent.run(_WANTED, _own(leases))}
        return {token for token in self._wanted if token in self._held}

    def note_change(self) -> None:
        """Have followers told soon. A NOTIFY in each append would make all commits of the server take turns."""
        if not self._has_changes:
            self._has_changes = True
            self._wake.set()

    def _leases(self) -> list[Lease]:
        return [lease for reference in self._held.valuerefs() if (lease := reference())]

    def _release_later(self, lease: Lease, *, clean: bool, wake: bool = False) -> None:
        self._unreleased[lease.token] = lease.name, lease.key, clean, time.monotonic() + 100 * self._term
        self._keep_running()
        if wake:
            self._wake.set()

    def _send_release(self, database: Database, token: int) -> None:
        if release := self._unreleased.get(token):
            name, key, clean, give_up_at = release
            if time.monotonic() < give_up_at:
                database.run(_RELEASE, {"name": name, "key": key, "token": token, "clean": clean})
            self._unreleased.pop(token, None)

    def _notify(self, database: Database) -> None:
        if self._has_changes:
            self._has_changes = False
            notify = f"SELECT pg_notify(%(channel)s, '')::text WHERE {WITHOUT_SYNC}"
            database.run(notify, {"channel": channel(database, "changed")})

    def _keep_running(self) -> None:
        with self._mutex:
            self._is_running = self._is_running or background.start_thread(self._run, "eventsink-leases")

    def _run(self) -> None:
        renew_at = time.monotonic() + self._term / _RENEWALS_PER_TERM
        while True:
            self._wake.wait(renew_at - time.monotonic())
            time.sleep(_NOTIFY_SECONDS)  # so that a burst of writes makes one notification
            self._wake.clear()
            try:
                if (now := time.monotonic()) >= renew_at:
                    self._renew(now)
                    renew_at = now + self._term / _RENEWALS_PER_TERM
                for token in list(self._unreleased):
                    self._send_release(self._urgent, token)
                self._notify(self._urgent)
            except EventSinkError:
                renew_at = time.monotonic() + min(_RETRY_SECONDS, self._term / _RENEWALS_PER_TERM)
                now = time.monotonic()
                for token, (*_, give_up_at) in self._unreleased.copy().items():
                    if give_up_at < now:
                        self._unreleased.pop(token, None)
            with self._mutex:
                if not (self._held or self._unreleased):
                    self._is_running = False
                    return

    def _renew(self, now: float) -> None:
        leases = self._leases()
        renewed = {token for (token,) in self._urgent.run(_RENEW, _own(leases))} if leases else set()
        for lease in leases:
            lease.valid_until = now + self._term if lease.token in renewed else 0.0
            if lease.token not in renewed and isinstance(lease, RunningMark) and lease.token in self._held:
                own = {"name": lease.name, "token": lease.token, "is_pooled": False, "term": self._term}
                self._urgent.run(_TAKE, self._identity | own)

    def _finish(self) -> None:
        for lease in self._leases():
            if not lease.key:  # a log's lease is released when its writer is closed
                self.release(lease)
        self.send_releases()


def _own(leases: list[Lease]) -> Parameters:
    return {"names": [each.name for each in leases], "tokens": [each.token for each in leases]}
