"""This module puts an imported session back where its program looks for it."""

from __future__ import annotations

import shlex
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from eventsink.errors import EventSinkError, StorageUnavailableError
from eventsink.events import Custom, Event
from eventsink.events.redaction import MASK
from eventsink.events.values import Json
from eventsink.formats import formats
from eventsink.formats.common.importer import Importer
from eventsink.formats.common.reading import MALFORMED, describe
from eventsink.formats.common.restoring import KeptEntry, RestorePlan, SessionToRestore
from eventsink.projections.meta import SessionMeta
from eventsink.store import EventStore
from eventsink.transfer.missing_entries import in_source_order
from eventsink.transfer.restored_files import Outcome, put_files


@dataclass(frozen=True, slots=True)
class RestoreReport:
    """A restore report says which files were put back, and how to resume the session.

    Attributes:
        session_id: The session's id.
        program: The name of its program's format.
        command: The command for a POSIX shell that resumes it in its workspace.
        written: The paths of the files that were written.
        unchanged: The paths of the files that were there already, with all that the log has and perhaps more.
        kept: The paths of the files that were left alone because they hold something else.
        warnings: What to know before resuming, such as that secrets were masked.
    """

    session_id: str
    program: str
    command: str
    written: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """This is true if every file now has what the log has."""
        return not self.kept

    def to_json(self) -> Json:
        """Return the report as a dict of JSON values, including `ok`."""
        return {"ok": self.ok} | asdict(self)


def restore_session(store: EventStore, session_id: str) -> RestoreReport:
    """Write an imported session's files, and its subagents', into the folder that its program uses on this machine.

    A file that exists is replaced only if the new content begins with all of it.

    Args:
        store: The store that holds the session. It is only read.
        session_id: The session's id.

    Raises:
        SessionNotFoundError: The store has no such session.
        EventSinkError: The log keeps no entries of a program that can be restored, or a file would lie outside the
            program's folder. Nothing was written.
    """
    importer, plan = _plan(store, session_id)
    for other in _related_plans(store, session_id, importer, plan):
        for name, content in other.files.items():  # a fork has only the start of its parent's file
            plan.files[name] = max(plan.files.get(name, b""), content, key=len)
    if any(MASK.encode() in content for content in plan.files.values()):
        plan.warnings.append(f"The session holds redacted text. The model will see {MASK} in place of each secret.")
    command = shlex.join(plan.command)
    if workspace := store.session(session_id).meta.workspace:
        command = f"cd -- {_quoted(workspace)} && {command}"
        if not Path(workspace).is_dir():
            plan.warnings.append(f"The workspace {workspace} does not exist here. Create it before you resume.")
    paths = put_files(_folder(importer), plan.files)
    written, unchanged, kept = (paths[each] for each in Outcome)
    return RestoreReport(session_id, importer.name, command, written, unchanged, kept, plan.warnings)


def restore_command(store: EventStore, meta: SessionMeta) -> str | None:
    """Return the shell command that restores a session, or None if its program or its lack of text rules that out."""
    importer = formats().get(meta.program or "")
    if not (importer and importer.restore and meta.event_counts.get("message")):
        return None
    dashes = "-- " * meta.id.startswith("-")
    return f"eventsink --root {_quoted(str(store.internals.backend.location))} restore {dashes}{_quoted(meta.id)}"


def resume_code(meta: SessionMeta) -> str | None:
    """Return the Python that resumes a session, unless it was imported or has no messages."""
    return f"store.resume({meta.id!r})" if meta.program not in formats() and meta.event_counts.get("message") else None


def _quoted(text: str) -> str:
    """Quote text for a shell. What a terminal would act on is written as escapes, within `$'…'`."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace")) + "'"


def _folder(importer: Importer) -> Path:
    return importer.usual_places()[0].absolute()


def _plan(store: EventStore, session_id: str) -> tuple[Importer, RestorePlan]:
    session, hooks = store.session(session_id), {name: each.restore for name, each in formats().items() if each.restore}
    meta, keepers, notes = session.meta, defaultdict[str, list[Event]](list), []
    for event in session:
        if event.native_format in hooks and isinstance(event.native, dict):
            keepers[event.native_format].append(event)
        elif isinstance(event, Custom):
            notes.append(event)
    name = meta.program if meta.program in formats() else next(iter(keepers), None)
    if name is None or name not in keepers:
        if name in hooks or not meta.event_counts.get("message"):
            cause = "only its usage is stored. Import it without --usage-only while its files exist"
        else:
            cause = f"it was not imported from one of {', '.join(hooks)}"
        raise EventSinkError(f"Session {session_id!r} cannot be restored: {cause}.")
    importer = formats()[name]
    entries = [KeptEntry(each.native, each.agent_id, bool(each.inherited)) for each in in_source_order(keepers[name])]
    try:
        plan = hooks[name](SessionToRestore(meta, entries, notes, _folder(importer)))
    except MALFORMED as error:
        raise EventSinkError(f"Session {session_id!r} cannot be restored from an entry: {describe(error)}.") from None
    if store.internals.backend.session(session_id).deleted_at():
        plan.warnings.append("The session was deleted once, and only what was said after that is restored.")
    return importer, plan


def _related_plans(store: EventStore, session_id: str, importer: Importer, plan: RestorePlan) -> list[RestorePlan]:
    """Return the plans of the sessions that this one continues, and of its subagents at any depth."""
    children = defaultdict(list)
    for meta in store.sessions():
        children[meta.parent_session_id].append(meta.id)
    waiting = [each for each in plan.continues if each in store] + children[session_id]
    seen, plans = {session_id}, []
    for other_id in waiting:
        if other_id in seen:
            continue
        seen.add(other_id)
        try:
            other_importer, other = _plan(store, other_id)
        except StorageUnavailableError:
            raise
        except EventSinkError as error:
            plan.warnings.append(f"A related session was left out. {error}")
            continue
        if other_importer is importer and (other.is_subagent or other_id in plan.continues):
            plans.append(other)
            waiting += [] if other_id in plan.continues else children[other_id]
    return plans
