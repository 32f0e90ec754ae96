"""This module divides the search index into parts, so that a deletion removes one part's files and keeps the rest.

tantivy keeps a deleted document's words until it merges their segment, which cannot be asked for. So a part is some
sessions with segments of their own, and a `.part` file lists both. tantivy learns of segments only from its
`meta.json`, which is written from those lists. A writer is shown one part, and so never merges across parts. A reader
is shown all, and so ranks as one index does.

The folder has no subfolders, since an older release deletes a session's words by removing each file in it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple
from uuid import uuid4

from eventsink.disk.filesystem import read_file, replace_file
from eventsink.events.values import Json
from eventsink.index.search.documents import VERSION
from eventsink.index.search.folder import COMMIT_FILE, Files, IndexFolder

_SUFFIX = ".part"
_SHARED_FILES = (COMMIT_FILE, ".tantivy-meta.lock", ".tantivy-writer.lock")  # they hold nothing of any session
_PARTS = 24  # more make a deletion cheaper and every search slower
_SMALL_PART_BYTES = 1 << 20  # indexing this much takes about as long as a commit
_SESSION_BYTES = 10_000  # and indexing this much, about as long as opening a session


class Part(NamedTuple):
    """A part is some sessions, and the segments that hold their words and no others.

    Attributes:
        since: When the oldest session was last active, as of its first indexing, in seconds since the epoch.
        keys: Every session that was ever put in the part, since its words may be there still.
        name: The file that the part is stored in. It is empty until then.
        commit: tantivy's `meta.json` for these segments alone.
        files: The sizes and times of the segments' files, since tantivy does not notice a changed byte by itself.
    """

    since: float
    keys: list[str]
    name: str = ""
    commit: Json = {}  # noqa: RUF012 - never changed
    files: Files = {}  # noqa: RUF012


class IndexParts:
    """These are the intact parts in an index folder. The caller holds the folder's lock.

    A file that no intact part lists is removed at once. It is damaged, another version's, or left by a crash.
    """

    def __init__(self, folder: IndexFolder) -> None:
        self.folder, self._fs = folder, folder.root.fs
        self.stored = [part for name in folder.names() if name.endswith(_SUFFIX) and (part := self._load(name))]
        self._remove_unlisted()

    def remove_holding(self, keys: set[str]) -> None:
        """Remove the parts that hold any of these sessions. This writes nothing, so it works on a full disk."""
        self.stored = [part for part in self.stored if keys.isdisjoint(part.keys)]
        self._remove_unlisted()

    def show(self, parts: Iterable[Part]) -> None:
        """Make these parts all that tantivy sees when it next opens the folder."""
        # Without its list of the files that it made, tantivy leaves the other parts' files alone.
        self.folder.remove([".managed.json"])
        path = self.folder.path / COMMIT_FILE
        if not (commits := [part.commit for part in parts if part.commit]):
            self.folder.remove([COMMIT_FILE])
            return
        segments = sorted((each for commit in commits for each in commit["segments"]), key=lambda s: s["segment_id"])
        data = json.dumps(max(commits, key=lambda commit: commit["opstamp"]) | {"segments": segments}).encode()
        if data != read_file(self._fs, path):  # rewriting it makes every other process open the index again
            replace_file(self._fs, path, data, durable=False)

    def save(self, group: list[Part]) -> Part:
        """Store what a writer that was shown `group` has committed, as one part that replaces the group."""
        commit = json.loads((self.folder.path / COMMIT_FILE).read_bytes())
        files = {name: stamp for name, stamp in self.folder.files().items() if _is_used(name, commit)}
        name, *joined = [part.name for part in group if part.name] or [uuid4().hex + _SUFFIX]
        part = Part(group[0].since, [key for each in group for key in each.keys], name, commit, files)
        self.folder.remove(joined)  # first, so that no crash leaves a session in two parts
        data = json.dumps({"version": VERSION, "part": part._asdict()}).encode()
        replace_file(self._fs, self.folder.path / name, data, durable=False)
        self.stored = [*(each for each in self.stored if each.name not in (name, *joined)), part]
        self._remove_unlisted()
        return part

    def _load(self, name: str) -> Part | None:
        path = self.folder.path
        with suppress(ValueError, KeyError, TypeError):
            content = json.loads(read_file(self._fs, path / name) or b"")
            part = Part(**content["part"])
            if (content["version"], part.name) == (VERSION, name) and all(
                self._fs.stamp(path / file) == tuple(stamp) for file, stamp in part.files.items()
            ):
                return part
        return None

    def _remove_unlisted(self) -> None:
        listed = {name for part in self.stored for name in (*_SHARED_FILES, part.name, *part.files)}
        self.folder.remove([name for name in self.folder.names() if name not in listed])


def group_by_age(parts: Collection[Part], log_bytes: Mapping[str, int]) -> list[list[Part]]:
    """Group parts that are next to each other in age, while a group stays within its share of the whole.

    Retention deletes the oldest sessions, so it removes whole parts and leaves few sessions to index again.
    """
    weighed = [(part, sum(log_bytes.get(key, 0) + _SESSION_BYTES for key in part.keys)) for part in parts]
    share = max(sum(weight for _, weight in weighed) // _PARTS, _SMALL_PART_BYTES)
    groups: list[list[Part]] = []
    room = 0
    for part, weight in sorted(weighed, key=lambda each: each[0].since):
        if weight > room:
            groups.append([])
            room = share
        groups[-1].append(part)
        room -= weight
    return groups


def _is_used(name: str, commit: Json) -> bool:
    """Return whether a commit needs a file. A segment's files are `ID.KIND`, and `ID.OPSTAMP.del` for its deletions."""
    segment_id, _, kind = name.partition(".")
    for segment in commit["segments"]:
        if segment["segment_id"].replace("-", "") == segment_id:
            return not kind.endswith(".del") or kind == f"{(segment['deletes'] or {}).get('opstamp')}.del"
    return False
