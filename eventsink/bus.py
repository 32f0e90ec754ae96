"""Agents emit their events on the bus, and sinks and other receivers listen to it."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from blinker import ANY, Signal

from eventsink.diagnostics import warn
from eventsink.errors import InvalidEventError, InvalidSessionIdError
from eventsink.events import Event

if TYPE_CHECKING:
    import asyncio

Receiver = Callable[[str, Any], object]


class BlockingReceiver:
    """This receiver waits for a server, so `emit_async` calls its `async_twin` in its place."""

    def __init__(self, plain: Callable[..., object], async_twin: Callable[..., object]) -> None:
        self._plain, self.async_twin, self.__qualname__ = plain, async_twin, _name_of(plain)

    def __call__(self, session_id: str, event: Event) -> object:
        return self._plain(session_id, event=event)


class EventBus:
    """An event bus carries events to sinks first, and then to other receivers.

    It has three blinker signals. The sender of each is the session id.

    Attributes:
        batch_signal: The signal that is sent once for each `emit`, with `events=`. Sinks listen to it, and their errors
            reach the caller of `emit`.
        event_signal: The signal that is then sent once for each event, with `event=`. The errors of its receivers are
            only logged.
        request_signal: The signal that an adapter sends before a model request, with the `tags=` that its response
            would have. A receiver refuses the request by raising, as a `Budget` does.
    """

    def __init__(self) -> None:
        self.batch_signal = Signal()
        self.event_signal = Signal()
        self.request_signal = Signal()
        self._latest: WeakValueDictionary[tuple[object, str], asyncio.Future[None]] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

    def subscribe(
        self,
        receiver: Receiver,
        *,
        session_id: str | None = None,
        types: type[Event] | tuple[type[Event], ...] = Event,
    ) -> Callable[[], None]:
        """Call `receiver` for each event that is emitted from now on, after the sinks have had it.

        Args:
            receiver: A plain or async function that takes the session id and the event. What it raises is only logged.
            session_id: Pass on only this session's events. The default is every session.
            types: Pass on only events of this class, or of these classes.

        Returns:
            A function that ends the subscription.
        """

        def deliver(sender: str, event: Event) -> object:
            return receiver(sender, event) if isinstance(event, types) else None

        deliver.__qualname__ = _name_of(receiver)
        self.event_signal.connect(deliver, ANY if session_id is None else session_id, weak=False)
        return lambda: self.event_signal.disconnect(deliver)

    def emit(self, session_id: str, *events: Event) -> None:
        """Send `events` to the session `session_id` as one batch, which a sink stores whole or not at all."""
        self._store(session_id, events)
        if self.event_signal.receivers:
            for unfinished in self._notify(session_id, events):
                self._finish_later(unfinished)

    async def emit_async(self, session_id: str, *events: Event) -> None:
        """Send `events` to the session `session_id` as `emit` does, but without blocking the event loop.

        Calls for one session keep their order. Cancelling a call does not undo it.
        """
        import asyncio

        from eventsink.threads import in_thread

        loop = asyncio.get_running_loop()
        start = partial(in_thread, self._store, session_id, events)

        async def start_after(earlier: asyncio.Future[None]) -> None:
            await asyncio.wait([earlier])
            await start()

        earlier = self._latest.get((loop, session_id))
        stored = loop.create_task(start_after(earlier)) if earlier and not earlier.done() else start()
        self._latest[loop, session_id] = stored
        await asyncio.shield(stored)
        for unfinished in self._notify(session_id, events, is_async=True):
            await unfinished

    def _store(self, session_id: str, events: tuple[Event, ...]) -> None:
        if not isinstance(session_id, str):
            raise InvalidSessionIdError(f"emit takes a session id first, not a {type(session_id).__name__}.")
        for event in events:
            if not isinstance(event, Event):
                raise InvalidEventError(f"emit takes events such as Message or Usage, not a {type(event).__name__}.")
        if not events or self.batch_signal.is_muted:
            return
        failure = None
        for sink in self.batch_signal.receivers_for(session_id):
            try:
                sink(session_id, events=events)
            except Exception as error:  # the other sinks must still get the events
                failure = failure or error
        if failure:
            raise failure

    def _notify(self, session_id: str, events: tuple[Event, ...], *, is_async: bool = False) -> Iterator[Any]:
        """Call the receivers, and yield a coroutine for each that is async."""
        if self.event_signal.is_muted:
            return
        for event in events:
            for receiver in self.event_signal.receivers_for(session_id):
                call = receiver.async_twin if is_async and isinstance(receiver, BlockingReceiver) else receiver
                try:
                    result = call(session_id, event=event)
                except Exception as error:
                    report_failure(receiver, error)
                else:
                    if inspect.isawaitable(result):
                        yield _guarded(receiver, result)

    def _finish_later(self, coroutine: Any) -> None:
        import asyncio

        try:
            task = asyncio.get_running_loop().create_task(coroutine)
        except RuntimeError:
            asyncio.run(coroutine)
        else:
            self._tasks.add(task)  # the loop holds tasks weakly
            task.add_done_callback(self._tasks.discard)


async def _guarded(receiver: object, result: Awaitable[object]) -> None:
    try:
        await result
    except Exception as error:
        report_failure(receiver, error)


def report_failure(receiver: object, error: Exception) -> None:
    # The error's own text could quote the event.
    warn("a receiver raised", receiver=_name_of(receiver), error=type(error).__name__)


def _name_of(receiver: object) -> str:
    return getattr(receiver, "__qualname__", type(receiver).__name__)
