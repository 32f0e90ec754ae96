"""`SessionManager`: conversations by key, for programs that must not block their event loop."""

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

T = TypeVar("T")


class SessionManager:
    """Chat sessions under `root`, by keys such as `telegram:42`. A key is the session's id in `store`.

    Calls on one key take effect in the order they were made, and cancelling one does not undo it.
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
        self._turns: WeakValueDictionary[tuple[object, str], asyncio.Lock] = WeakValueDictionary()
        self._running: set[asyncio.Task[Any]] = set()

    @classmethod
    def with_dir(cls, sessions_dir: PathLike, **options: Any) -> Self:
        """The same as the constructor. It touches nothing."""
        return cls(sessions_dir, **options)

    @classmethod
    async def discover(cls, home: PathLike | None = None, *, fs: FileSystem | None = None, **options: Any) -> Self:
        """Use `~/.clawft/workspace/sessions`, else nanobot's folder, else create the first."""
        start = None if home is None else Path(home).expanduser().absolute()
        return cls(await asyncio.to_thread(discover, fs or LocalFileSystem(), start), fs=fs, **options)

    def __repr__(self) -> str:
        return f"SessionManager({str(self.store.internals.backend.location)!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def sessions_dir(self) -> Path:
        """The root: the folder that old files are in, and that the command line takes as `--root`."""
        return self.store.root

    async def get_or_create(self, key: str) -> ChatSession:
        """A current copy of the session, or an empty one that is not yet stored. One that cannot be read raises."""
        return await self._in_turn(key, lambda: self._storage.get_or_create(key))

    async def load_session(self, key: str) -> ChatSession:
        """A copy read from disk, past the cache. Raises `SessionNotFoundError` if there is none."""
        return await self._in_turn(key, lambda: self._storage.load(key))

    async def save_session(self, session: ChatSession) -> None:
        """Append what has changed in this copy since it was loaded or saved. What others stored meanwhile stays."""
        ours = snapshot(session)
        await self._in_turn(ours.key, lambda: self._storage.save(session, ours))

    async def append_turn(
        self, key: str, role: str, content: Any, extras: Mapping[str, Any] | None = None, **more: Any
    ) -> None:
        """Store one message, as `ChatSession.add_message` makes it, without loading the session."""
        turn = ChatSession(key)
        turn.add_message(role, content, extras, **more)
        message = copied(turn.messages[0])
        await self._in_turn(key, lambda: self._storage.append(key, message))

    async def list_sessions(self) -> list[str]:
        """The keys, sorted, including those that are still only in old files."""
        return await asyncio.to_thread(self._storage.keys)

    async def invalidate(self, key: str) -> None:
        """Drop a session from the cache. This only frees memory, since the cache is never out of date."""
        self._storage.cache.take(key)

    async def delete_session(self, key: str) -> None:
        """Delete a session with its history, if there is one. An old file stays, and is no longer read."""
        await self._in_turn(key, lambda: self._storage.delete(key))

    async def flush(self) -> None:
        """Finish the calls under way and sync what they wrote. Raises if a sync has failed."""
        await self._flush(release=False)

    async def close(self) -> None:
        """`flush`, and let go of the sessions' files. The manager can still be used afterwards."""
        await self._flush(release=True)

    async def _flush(self, *, release: bool) -> None:
        loop = asyncio.get_running_loop()
        if running := [task for task in self._running.copy() if task.get_loop() is loop]:
            await asyncio.wait(running)
        await asyncio.to_thread(self._storage.flush, release=release)

    async def _in_turn(self, key: str, work: Callable[[], T]) -> T:
        """Waiting on the loop leaves a busy key only one of the threads that all keys share."""

        async def run() -> T:
            async with self._turns.setdefault((asyncio.get_running_loop(), key), asyncio.Lock()):
                return await asyncio.to_thread(work)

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
