"""`SessionWriter` writes one session directly, without a bus."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from eventsink.billing.price_book import named_price_file
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError, InvalidEventError, SessionExistsError
from eventsink.events import (
    Audit,
    CompactionBoundary,
    Event,
    Message,
    SessionFinished,
    SessionStarted,
    SessionUpdated,
    ToolResult,
    Usage,
)
from eventsink.events.codec import Draft, Redact, from_record, to_draft
from eventsink.events.lifecycle import STATUS_SYNONYMS
from eventsink.events.tools import tool_registry
from eventsink.session.backends import as_folder, open_backend, session_in_folder
from eventsink.session.engine import Durability, Engine, is_synced, open_engine
from eventsink.session.orphans import INTERRUPTED, closing_events, unanswered_calls
from eventsink.session.reader import SessionReader
from eventsink.session.reentry import one_at_a_time
from eventsink.storage.backend import Backend
from eventsink.storage.ids import new_session_id

_STATUSES = ("completed", "failed", "crashed", "interrupted", "paused", "active")


class SessionWriter:
    """A session writer holds one session's lock until it is closed. Every call raises if it fails.

    Get one from `create`, `open_existing` or `EventStore.resume`. Threads may share it.
    """

    def __init__(self, engine: Engine, durability: Durability = "written", redact: Redact | None = None) -> None:
        """Use `create`, `open_existing` or `EventStore.resume`."""
        self._engine, self._sync, self._redact = engine, is_synced(durability), redact

    @classmethod
    def create(
        cls,
        workspace: PathLike,
        goal: str,
        model: str,
        provider: str,
        *,
        root: PathLike | Backend | None = None,
        session_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        durability: Durability = "written",
        redact: Redact | None = None,
        prices: PathLike | None = None,
    ) -> Self:
        """Start a new session. Raises `SessionExistsError` if its id is taken.

        Args:
            workspace: The folder that the agent works in. It is recorded, and never written into.
            goal: What the run is meant to achieve.
            model: The model's name. It also prices any usage that names no model.
            provider: The model's provider, such as `"openai"`.
            root: A folder or a `postgresql://` URL. The default is `$EVENTSINK_ROOT`, or else the user's data folder.
            session_id: The new session's id. By default one is made from the time and the workspace.
            tags: Labels to filter and group by, such as `{"customer": "acme"}`.
            durability: `"written"` survives a crash of the process, and is synced within about a second. `"synced"`
                survives a power cut as soon as the call returns.
            redact: A function that gets each event before it is hashed, and returns the one to store. See
                `redact_secrets`.
            prices: A price file, as for `EventStore`.
        """
        return cls.create_with_tools(
            workspace,
            goal,
            model,
            provider,
            (),
            root=root,
            session_id=session_id,
            tags=tags,
            durability=durability,
            redact=redact,
            prices=prices,
        )

    @classmethod
    def create_with_tools(
        cls,
        workspace: PathLike,
        goal: str,
        model: str,
        provider: str,
        tool_specs: Iterable[Any],
        preset: str | None = None,
        *,
        root: PathLike | Backend | None = None,
        session_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        durability: Durability = "written",
        redact: Redact | None = None,
        prices: PathLike | None = None,
    ) -> Self:
        """Start a new session, and store a hash of its tools for `EventStore.resume` to check.

        Args:
            workspace: The folder that the agent works in. It is recorded, and never written into.
            goal: What the run is meant to achieve.
            model: The model's name. It also prices any usage that names no model.
            provider: The model's provider, such as `"openai"`.
            tool_specs: The tools, in any form that `ToolSpec.of` reads. If there are none, no hash is stored.
            preset: The name of the agent's configuration, if it has one.
            root: A folder or a `postgresql://` URL. The default is `$EVENTSINK_ROOT`, or else the user's data folder.
            session_id: The new session's id. By default one is made from the time and the workspace.
            tags: Labels to filter and group by, such as `{"customer": "acme"}`.
            durability: `"written"` survives a crash of the process, and is synced within about a second. `"synced"`
                survives a power cut as soon as the call returns.
            redact: A function that gets each event before it is hashed, and returns the one to store. See
                `redact_secrets`.
            prices: A price file, as for `EventStore`.
        """
        is_synced(durability)
        path, tools = Path(workspace).expanduser().resolve(), list(tool_specs)
        details = {"workspace": str(path), "goal": goal, "model": model, "provider": provider, "preset": preset}
        started = SessionStarted(**details, tags=tags, **(tool_registry(tools) if tools else {}))  # type: ignore[arg-type]
        session = open_backend(root).session(new_session_id(path) if session_id is None else session_id)
        writer = cls(open_engine(session, prices=named_price_file(prices)), durability, redact)
        try:
            if writer._engine.state.meta.head.seq:
                raise SessionExistsError(f"Session {session_id!r} exists already. Resume it, or choose another id.")
            writer.write(started)
            writer.flush()
        except BaseException:
            writer.close()
            raise
        return writer

    @classmethod
    def open_existing(
        cls,
        session_dir: PathLike,
        *,
        durability: Durability = "written",
        redact: Redact | None = None,
        prices: PathLike | None = None,
    ) -> Self:
        """Carry on a session where it stopped, and mark it active. `EventStore.resume` also checks its tools.

        Args:
            session_dir: The session's folder, `<root>/sessions/<id>`.
            durability: `"written"` survives a crash of the process, and is synced within about a second. `"synced"`
                survives a power cut as soon as the call returns.
            redact: A function that gets each event before it is hashed, and returns the one to store. See
                `redact_secrets`.
            prices: A price file, as for `EventStore`.
        """
        is_synced(durability)
        engine = open_engine(session_in_folder(session_dir), must_exist=True, prices=named_price_file(prices))
        writer = cls(engine, durability, redact)
        writer._activate()
        return writer

    @property
    def session_id(self) -> str:
        """This is the id of the session that is being written."""
        return self._engine.session.id

    @property
    def session_dir(self) -> Path:
        """This is the folder that holds the session's files."""
        return as_folder(self._engine.session.location)

    @property
    def message_count(self) -> int:
        """This counts the messages and tool results in all lanes."""
        with self._engine.mutex:
            return self._engine.state.meta.message_count

    @property
    def last_uuid(self) -> str | None:
        """This is the uuid of the latest message or tool result."""
        with self._engine.mutex:
            return self._engine.state.meta.last_uuid

    @property
    def closed(self) -> bool:
        """This is true once the writer has been closed, and in a forked child."""
        return self._engine.closed

    @property
    def reader(self) -> SessionReader:
        """The reader sees everything that this writer has stored so far."""
        return SessionReader(self._engine.session)

    @one_at_a_time
    def write(self, *events: Event) -> None:
        """Store `events` of any type as one batch, which is kept whole or not at all."""
        self._engine.write([to_draft(event, self._redact) for event in events], self._sync)

    def append(
        self, message: Message | ToolResult, parent_uuid_override: str | None = None, usage: Usage | None = None
    ) -> str:
        """Store a message, and return its uuid.

        Args:
            message: The message or tool result.
            parent_uuid_override: The uuid of its parent. The default is the previous message in its lane.
            usage: What the response used. It is stored in the same batch, and linked to the message.
        """
        if not isinstance(message, Message | ToolResult):
            raise InvalidEventError(f"append takes a Message or ToolResult, not a {type(message).__name__}. Use write.")
        if parent_uuid_override is not None:
            message = message.replace(parent_uuid=parent_uuid_override)
        if usage is None:
            self.write(message)
        elif isinstance(usage, Usage):
            link = {"message_uuid": message.uuid, "agent_id": message.agent_id, "agent": message.agent}
            if "uuid" in message.model_fields_set and "uuid" not in usage.model_fields_set:
                usage = usage.replace(uuid=f"{message.uuid}:usage")  # so that a resent message is not charged again
            self.write(message, usage.replace(**{k: v for k, v in link.items() if getattr(usage, k) is None}))
        else:
            raise InvalidEventError(f"usage must be a Usage, not a {type(usage).__name__}. See its from_ constructors.")
        return message.uuid

    def append_with_audit(
        self,
        message: Message | ToolResult,
        audit: Audit | None,
        parent_uuid_override: str | None = None,
        usage: Usage | None = None,
    ) -> str:
        """Store a tool result with its audit, and return its uuid.

        Args:
            message: The message or tool result.
            audit: How the tool ran. With None, this is the same as `append`.
            parent_uuid_override: The uuid of its parent. The default is the previous message in its lane.
            usage: What the response used. It is stored in the same batch, and linked to the message.
        """
        if audit is not None:
            if not isinstance(message, ToolResult):
                raise InvalidEventError("Only a ToolResult takes an audit. Pass audit=None for other messages.")
            message = message.replace(audit=audit)
        return self.append(message, parent_uuid_override, usage)

    def write_compact_boundary(
        self,
        turn: int,
        compacted_count: int,
        summary_uuid: str | None = None,
        *,
        kept_uuids: Iterable[str] | None = None,
        tokens_before: int | None = None,
        tokens_after: int | None = None,
    ) -> None:
        """Cut the context down to a summary, the kept messages and whatever comes later. The history keeps everything.

        Args:
            turn: The number of the turn at which the compaction happened.
            compacted_count: How many messages the summary stands for.
            summary_uuid: The uuid of the summary message, which may be written before or after this call.
            kept_uuids: The uuids of earlier messages that stay in the context.
            tokens_before: The context's size before the compaction.
            tokens_after: Its size afterwards.
        """
        self.write(
            CompactionBoundary(
                turn=turn,
                compacted_count=compacted_count,
                summary_uuid=summary_uuid,
                kept_uuids=None if kept_uuids is None else list(kept_uuids),
                tokens_before=tokens_before,
                tokens_after=tokens_after,
            )
        )

    def close_orphans(self, content: str = INTERRUPTED) -> list[ToolResult]:
        """Answer each tool call that has no result with an error that says `content`, and return those results.

        A provider refuses a context that has an unanswered call. Calls that await an approval are left open.
        """
        engine = self._engine
        with engine.mutex:
            state = engine.state
            orphans = [c for c in unanswered_calls(engine.log, state) if c.tool_call_id not in state.awaiting_approval]
            events = closing_events(engine.log, state, orphans, content) if orphans else []
            self.write(*events)
        return [event for event in events if isinstance(event, ToolResult)]

    def set_name(self, name: str) -> None:
        """Give the session the `name` that listings show."""
        self.write(SessionUpdated(name=name))

    def finish(self, status: str = "completed") -> None:
        """Store the session's final `status` and flush. The writer stays open, and a later message makes it active
        again.

        The status is one of completed, failed, crashed, interrupted, paused and active.
        """
        status = STATUS_SYNONYMS.get(status, status)
        if status not in _STATUSES:
            raise InvalidArgumentError(f"{status!r} is not a status. Use one of: {', '.join(_STATUSES)}.")
        self.write(SessionFinished(status=status))
        self.flush()

    @one_at_a_time
    def flush(self) -> None:
        """Sync the log and bring `meta.json` up to date."""
        self._engine.flush()

    @one_at_a_time
    def close(self) -> None:
        """Flush, and release the lock. A session that was not finished stays open to `resume`."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _activate(self) -> None:
        if self._engine.state.meta.status != "active":
            self.write(SessionUpdated(status="active"))


class AttachedWriter:
    """An attached writer is how a sink writes through a `SessionWriter` that its caller still owns."""

    def __init__(self, writer: SessionWriter) -> None:
        self.engine, self.redact, self._sync = writer._engine, writer._redact, writer._sync

    def write(self, drafts: Sequence[Draft], sync: bool) -> None:
        """Store the sink's drafts. The writer's redaction applies too, and so does the stricter durability."""
        if self.redact:
            drafts = [Draft(to_draft(from_record(fields), self.redact).fields, given) for fields, given in drafts]
        self.engine.write(drafts, sync or self._sync)
