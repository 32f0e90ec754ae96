"""What sessions are chosen and ordered by. No prompt, name, goal or metadata is here, or anywhere in the catalog."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from eventsink.disk.filesystem import PathLike
from eventsink.events.values import microseconds
from eventsink.index.listing import has_tags
from eventsink.projections.meta import SessionMeta, meta_adapter


class Brief(NamedTuple):
    """`meta_digest` tells whether `meta.json` can be taken as it is."""

    id: str
    updated: int | None
    status: str
    workspace: str | None
    tags: dict[str, str]
    parent_session_id: str | None
    meta_digest: str

    @classmethod
    def of(cls, meta: SessionMeta) -> Brief:
        updated = microseconds(meta.updated_at) if meta.updated_at else None
        as_written = meta_adapter().dump_json(meta, indent=2, warnings=False) + b"\n"
        return cls(meta.id, updated, meta.status, meta.workspace, meta.tags, meta.parent_session_id, digest(as_written))

    def recency(self) -> tuple[bool, int, str]:
        return self.updated is not None, self.updated or 0, self.id


@dataclass(frozen=True)
class SessionFilter:
    tags: Mapping[str, str] | None = None
    workspaces: frozenset[str] | None = None
    status: str | None = None
    updated_before: int | None = None

    def accepts(self, brief: Brief) -> bool:
        before = self.updated_before
        return (
            has_tags(brief.tags, self.tags)
            and self.status in (None, brief.status)
            and (self.workspaces is None or brief.workspace in self.workspaces)
            and (before is None or (brief.updated is not None and brief.updated < before))
        )


def spellings(workspace: PathLike | None) -> frozenset[str] | None:
    """As it was given, since it may be another machine's, and as this machine resolves it."""
    if not workspace:
        return None
    resolved = os.path.realpath(os.path.expanduser(workspace))  # noqa: PTH111 - Path's raises for an unknown user
    return frozenset({str(workspace), str(Path(workspace)), resolved})


def digest(data: bytes) -> str:
    return blake3(data).hexdigest(8)
