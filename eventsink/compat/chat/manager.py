"""This module holds `SessionManager`, the async API for chat sessions."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from eventsink.compat.chat.changes import snapshot
from eventsink.compat.chat.old_files import discover
from eventsink.compat.chat.session import ChatSession, copied
from eventsink.compat.chat.storage import ChatStorage
from eventsink.diagnostics import warn
from eventsink.disk.filesystem import FileSystem, LocalFileSystem, PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.codec import Redact
from eventsink.formats.common.chat_names import check_key
from eventsink.session.engine import Durability, is_synced
from eventsink.store import EventStore
from eventsink.threads import in_thread

T = TypeVar("T")


class SessionManager:
    """A session manager stores chat sessions by keys such as `telegram:42`, without blocking the event loop.

    A key is the session's id in `store`. Calls on one key take effect in the order they were made, and cancelling one
    does not undo it.

    Args:
        root: The root folder (None for the default), or an `EventStore`.
        fs: The file system that the root folder is on. The default is the local one.
        cache_size: How many sessions to keep in memory.
        durability: `"written"` survives a crash of the process. `"synced"` also survives a power cut.
        redact: A function that is given each event, and returns the one to store.
    """

    def __init__(
        self,
        root: PathLike | EventStore | None = None,
        *,
        fs: FileSystem | None = None,
        cache_size: int = 256,
        durability: Durability = "written",
        redact: Redact | None = None,
    ) -> None:
        if cache_size < 0:
            raise InvalidArgumentError(f"cache_size must be 0 or more, not {cache_size}.")
        if isinstance(root, EventStore) and fs is not None:
            raise InvalidArgumentError("An EventStore has its own file system. Give fs to the EventStore instead.")
        self.store = root if isinstance(root, EventStore) else EventStore(root, fs=fs)
        self._storage = ChatStorage(self.store, cache_size, is_synced(durability), redact)
        self._key_locks: WeakValueDictionary[tuple[object, str], asyncio.Lock] = WeakValueDictionary()
        self._running: set[asyncio.Task[Any]] = set()

    @classmethod
    def with_dir(cls, sessions_dir: PathLike, **options: Any) -> Self:
        """Return a manager for the folder `sessions_dir`, with the constructor's `options`. This creates nothing."""
        return cls(sessions_dir, **options)

    @classmethod
    async def discover(cls, home: PathLike | None = None, *, fs: FileSystem | None = None, **options: Any) -> Self:
        """Return a manager for `~/.clawft/workspace/sessions`, which is created unless nanobot has a folder.

        Args:
            home: The folder to use in place of `~`.
            fs: The file system to look in. The default is the local one.
            options: Other arguments for the constructor.
        """
        start = None if home is None else Path(home).expanduser().absolute()
        return cls(await in_thread(discover, fs or LocalFileSystem(), start), fs=fs, **options)

    def __repr__(self) -> str:
        return f"SessionManager({str(self.store.internals.backend.location)!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def sessions_dir(self) -> Path:
        """This is the root folder, which holds any old files and which the command line takes as `--root`."""
        return self.store.root

    async def get_or_create(self, key: str) -> ChatSession:
        """Return a current copy of the session `key`, or an empty session that is not stored yet.

        A session that cannot be read raises, and is never replaced by an empty one.
        """
        return await self._run_in_order(key, lambda: self._storage.get_or_create(key))

    async def load_session(self, key: str) -> ChatSession:
        """Read the session `key` from storage, bypassing the cache. Raises `SessionNotFoundError` if there is none."""
        return await self._run_in_order(key, lambda: self._storage.load(key))

    async def save_session(self, session: ChatSession) -> None:
        """Store what has changed in `session` since it was loaded or saved. What others stored meanwhile is kept."""
        ours = snapshot(session)
        await self._run_in_order(ours.key, lambda: self._storage.save(session, ours))

    async def append_turn(
        self, key: str, role: str, content: Any, extras: Mapping[str, Any] | None = None, **more: Any
    ) -> None:
        """Store one message with the current time, without loading the session.

        Args:
            key: The session's key. The session is created if there is none.
            role: The message's role, such as `"user"`.
            content: The message's content.
            extras: Other keys for the message.
            more: Further keys, such as `tool_calls`.
        """
        turn = ChatSession(key)
        turn.add_message(role, content, extras, **more)
        message = copied(turn.messages[0])
        await self._run_in_order(key, lambda: self._storage.append(key, message))

    async def list_sessions(self) -> list[str]:
        """Return the keys of all sessions, sorted, including those that are still only in old files."""
        return await in_thread(self._storage.keys)

    async def invalidate(self, key: str) -> None:
        """Drop the session `key` from the cache. This only frees memory, since the cache is never out of date."""
        self._storage.cache.take(key)

    async def delete_session(self, key: str) -> None:
        """Delete the session `key` with its history, if there is one. An old file stays, but is no longer read."""
        await self._run_in_order(key, lambda: self._storage.delete(key))

    async def flush(self) -> None:
        """Wait for the calls under way, and sync what they wrote. Raises if a sync has failed."""
        await self._flush(release=False)

    async def close(self) -> None:
        """Do what `flush` does, and release the sessions' files. The manager can still be used afterwards."""
        await self._flush(release=True)

    async def _flush(self, *, release: bool) -> None:
        loop = asyncio.get_running_loop()
        if running := [task for task in self._running.copy() if task.get_loop() is loop]:
            await asyncio.wait(running)
        await in_thread(self._storage.flush, release=release)

    async def _run_in_order(self, key: str, work: Callable[[], T]) -> T:
        """Run `work` in a worker thread, after the earlier calls on this key.

        Calls wait on the event loop, so a busy key takes only one of the threads that all keys share.
        """

        async def run() -> T:
            async with self._key_locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock()):
                return await in_thread(work)

        check_key(key)
        task = asyncio.create_task(run())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(lambda task: _report_failure(key, task))
            raise


def _report_failure(key: str, task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        warn("a call failed after it was cancelled", session=key, error=str(error))
