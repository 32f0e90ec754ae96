"""These are eventsink's errors. Their messages name the cause and the next step, and never quote event content."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Location = Path | str  # a location is a path, or a backend's own description of a place


class EventSinkError(Exception):
    """This is the base class of every error that eventsink raises."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than their message, which pickle's default cannot rebuild.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class InvalidArgumentError(EventSinkError, ValueError):
    """A call was given a value that it cannot use."""


class InvalidEventError(EventSinkError, ValueError):
    """An event cannot be stored as it is. Trying again will not help."""


class RecordTooLargeError(InvalidEventError):
    """An event is past the size or nesting limit."""


class UuidConflictError(InvalidEventError):
    """The session already holds a different event with this uuid."""


class InvalidSessionIdError(InvalidArgumentError):
    """A session id is empty, too long or not text."""


class SessionNotFoundError(EventSinkError, LookupError):
    """No session has this id."""


class SessionExistsError(EventSinkError):
    """A session with this id has already been created."""


class SessionLockedError(EventSinkError):
    """Another writer holds the session `session_id`. Its `pid` and `host` are None if they are not known."""

    def __init__(self, session_id: str, pid: int | None, host: str | None) -> None:
        holder = f"process {pid} on {host}" if pid else "another process"
        super().__init__(
            f"Session {session_id!r} is being written by {holder}. Wait for it or close its writer; "
            "to share a writer with a sink, call sink.attach(writer)."
        )
        self.session_id, self.pid, self.host = session_id, pid, host


class SequenceConflictError(EventSinkError):
    """Someone else saved the session `session_id` after the caller loaded it.

    `expected` is the sequence number that the caller had, and `stored` is the current one.
    """

    def __init__(self, session_id: str, expected: int, stored: int) -> None:
        super().__init__(
            f"Session {session_id!r} is at sequence {stored}, not {expected}: it was written since you loaded it. "
            "Load it again, or use the meta that the last write returned."
        )
        self.session_id, self.expected, self.stored = session_id, expected, stored


class WriterClosedError(EventSinkError):
    """The writer was closed, or it belongs to the parent of this forked process."""


class StorageError(EventSinkError, OSError):
    """The operating system or the database refused a read or a write. `errno` is the error number, if there is one."""

    def __str__(self) -> str:
        return str(self.args[0])


class StorageUnavailableError(StorageError):
    """The database did not answer, or had no connection to spare. A later try may succeed."""


class LeaseLostError(StorageError):
    """A writer's lease expired and another took it, so nothing was written."""


class DamagedLogError(EventSinkError):
    """A log holds bytes that eventsink did not write, or lacks some that it did.

    Attributes:
        path: Where the log is.
        line: The number of the line at which the damage begins.
        offset: The same place in bytes.
        reason: What is wrong there.
    """

    def __init__(self, path: Location, line: int, offset: int, reason: str) -> None:
        super().__init__(
            f"{path}, line {line}, offset {offset}: {reason}. "
            "`eventsink verify` lists the damage, and `eventsink repair` steps over it."
        )
        self.path, self.line, self.offset, self.reason = path, line, offset, reason


class UnsupportedFormatError(EventSinkError):
    """A session was written by a newer eventsink."""


class NothingToImportError(EventSinkError):
    """No file under the given paths is a transcript."""


class UnreadableSourceError(EventSinkError):
    """Another program's session cannot be read at all."""


class PriceFileError(EventSinkError):
    """The price file cannot be used: `prices.toml`, or the one that `prices=` or `$EVENTSINK_PRICES` names."""


class ToolsChangedError(EventSinkError):
    """A session is being resumed with other tools than it was recorded with.

    `added`, `removed` and `changed` list the names of the tools that differ.
    """

    def __init__(self, session_id: str, added: Sequence[str], removed: Sequence[str], changed: Sequence[str]) -> None:
        kinds = {"added": added, "removed": removed, "changed": changed}
        detail = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in kinds.items() if names)
        super().__init__(
            f"The tools of session {session_id!r} have changed ({detail or 'only their hash was stored'}). "
            "Resume with the original tools, or pass allow_tool_changes=True."
        )
        self.added, self.removed, self.changed = list(added), list(removed), list(changed)


class EventsNotStoredError(EventSinkError):
    """A sink accepted events that are not in the log.

    `waiting` counts those that will be tried again, and `dropped` those that will not.
    """

    def __init__(self, waiting: int, dropped: int, cause: BaseException | None) -> None:
        super().__init__(
            f"{waiting + dropped} event(s) were not stored: {waiting} can be retried with flush(), "
            f"{dropped} cannot. Last error: {cause}"
        )
        self.waiting, self.dropped = waiting, dropped


class BudgetExceededError(EventSinkError):
    """A budget has refused a model request. The session can be resumed once the budget allows it.

    `status` is the `BudgetStatus` that decided it, with the limit, the cost so far and the end of the period.
    """

    def __init__(self, message: str, status: Any = None) -> None:
        super().__init__(message)
        self.status = status


class SessionDeletedError(EventSinkError):
    """A session was deleted while a run was recording in it. The run must stop, since it still holds the text."""


class AlreadyResumedError(EventSinkError):
    """A paused run has been resumed already, and resuming it again would run its tools twice."""


class MaskedArgumentsError(EventSinkError):
    """A tool was about to run on arguments that redaction had changed."""


class RerunStoppedError(EventSinkError):
    """A rerun cannot go on safely. It is raised inside the agent, and `rerun` returns the reason in its result."""


class UncheckedToolsWarning(UserWarning):
    """A session was resumed with tools, but holds no tool hash to compare them with."""


def storage_error(action: str, path: Location, error: OSError) -> StorageError:
    wrapped = StorageError(
        f"Cannot {action} {path}: {error.strerror or error}. Earlier records are intact; fix the cause and try again."
    )
    wrapped.errno = error.errno
    return wrapped


@contextmanager
def storage_errors(action: str, path: Location) -> Iterator[None]:
    """Raise any `OSError` of the block as a `StorageError` that names the `action` and the `path`."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise storage_error(action, path, error) from error
