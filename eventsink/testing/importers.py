"""These checks hold for every importer, eventsink's own and other packages'."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from eventsink.billing.totals import CostTotals
from eventsink.disk.filesystem import PathLike
from eventsink.errors import NothingToImportError
from eventsink.events import Message, ToolResult
from eventsink.formats.common.importer import Importer
from eventsink.store import EventStore
from eventsink.transfer.importing import import_sessions, run_import
from eventsink.transfer.request import ImportRequest
from eventsink.transfer.watching import ImportWatch


def check_importer(
    importer: Importer, folder: PathLike, totals: Mapping[str, Mapping[str, Any]], *, earlier: PathLike | None = None
) -> None:
    """Import sample files in several ways, and raise `AssertionError` unless the importer keeps every rule.

    The totals are as expected; importing twice is importing once; importing a part and then the whole is importing the
    whole, also under a watch; importing only usage gives the same totals; and the files are left as they were.

    Args:
        importer: The importer to check.
        folder: The folder with the sample files.
        totals: For each session's id, some fields of its `CostTotals`, such as `{"output_tokens": 500}`.
        earlier: A copy of the folder from before the sessions had ended. The default has half of each JSON Lines file.
    """
    with TemporaryDirectory() as scratch:
        sources = shutil.copytree(folder, Path(scratch, "sources"))
        whole, staged, bare = (EventStore(Path(scratch, name)) for name in ("whole", "staged", "usage"))
        files = _contents(sources)
        report = import_sessions(whole, sources, format=importer)
        _expect("the import leaves nothing out", [report.failed, report.ok], [[], True])
        _expect("the sources are left as they were", _contents(sources), files)
        costs = _costs(whole)
        found = {id_: {name: getattr(cost, name) for name in totals.get(id_, ())} for id_, cost in costs.items()}
        _expect("the totals match", found, {id_: dict(expected) for id_, expected in totals.items()})

        shutil.rmtree(whole.root / "cache")
        _expect("a second import adds nothing", import_sessions(whole, sources, format=importer).events, 0)

        import_sessions(bare, sources, format=importer, usage_only=True)
        _expect("usage alone gives the same totals", _costs(bare), costs)

        shutil.rmtree(sources)
        _copy_part(Path(folder), sources) if earlier is None else shutil.copytree(earlier, sources)
        import_sessions(staged, sources, format=importer)
        shutil.rmtree(sources)
        import_sessions(staged, shutil.copytree(folder, sources), format=importer)
        _expect("a part and then the whole give the same totals", _costs(staged), costs)
        _expect("a part and then the whole give the same conversations", _conversations(staged), _conversations(whole))

        if earlier is None:
            watched = _watch_growing(importer, sources, EventStore(Path(scratch, "watched")))
            _expect("a watch gives the same totals", _costs(watched), costs)
            _expect("a watch gives the same conversations", _conversations(watched), _conversations(whole))


def _watch_growing(importer: Importer, folder: Path, store: EventStore) -> EventStore:
    """Import a folder's JSON Lines files several times while they grow from half their size, and return the store."""
    watch, files = ImportWatch(), {path: path.read_bytes() for path in folder.rglob("*.jsonl")}
    for eighths in (4, 5, 6, 7, 8):
        for path, content in files.items():
            path.write_bytes(content[: len(content) * eighths // 8])
        with suppress(NothingToImportError):
            run_import(store, ImportRequest(folder, format=importer), watch)
    return store


def _expect(rule: str, found: Any, expected: Any) -> None:
    if isinstance(found, dict):
        wrong = sorted(key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key))[:1]
        found, expected = ({key: each.get(key) for key in wrong} for each in (found, expected))
    if found != expected:
        raise AssertionError(f"The importer breaks the rule that {rule}: it gave {found!r}, not {expected!r}.")


def _contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _copy_part(folder: Path, target: Path) -> None:
    for path in shutil.copytree(folder, target).rglob("*.jsonl"):
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(lines[: len(lines) // 2 + 1]))


def _costs(store: EventStore) -> dict[str, CostTotals]:
    return {meta.id: meta.cost for meta in store.sessions()}


def _conversations(store: EventStore) -> dict[tuple[str, str], object]:
    found: dict[tuple[str, str], object] = {}
    for meta in store.sessions():
        session = store.session(meta.id)
        found[meta.id, "details"] = meta.name, meta.workspace, meta.parent_session_id, meta.status
        for lane in session.lanes():
            history = [event for event in session.lane(lane.agent_id) if isinstance(event, Message | ToolResult)]
            found[meta.id, f"history of {lane.agent_id}"] = sorted((event.uuid, event.text) for event in history)
            found[meta.id, f"context of {lane.agent_id}"] = [event.uuid for event in session.context(lane.agent_id)]
    return found
