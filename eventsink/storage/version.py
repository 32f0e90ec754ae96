"""Versions tell whether a session has changed without reading it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple, Self


class Version(NamedTuple):
    """A version describes how a session is stored now. If two versions are equal, nothing changed in between.

    `size` is the length of the log in bytes, and `modified_ns` is when it was last written. The other numbers are the
    backend's own: `identity` differs once the log is replaced, `revision` once it is touched in any way, and `snapshot`
    once the stored meta changes.
    """

    size: int = 0
    modified_ns: int = 0
    identity: int = 0
    revision: int = 0
    snapshot: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the text that `str` gave. Raises `ValueError` for any other."""
        size, modified_ns, identity, revision, snapshot = map(int, text.split())
        return cls(size, modified_ns, identity, revision, snapshot)

    def __str__(self) -> str:
        return " ".join(map(str, self))

    def extends(self, earlier: Version) -> bool:
        """Return whether the log is untouched since `earlier`, or is the same log and has grown."""
        return self[:4] == earlier[:4] or (self.identity == earlier.identity and self.size > earlier.size)


class Changes(NamedTuple):
    """This is the answer of `Backend.changes`: the current versions of the sessions that may have changed.

    `checked` holds the keys that the backend looked at, or is None if it looked at all. A key that was checked and is
    not in `versions` has no session. Pass `token` to the next call.
    """

    versions: dict[str, Version]
    checked: Collection[str] | None
    token: object

    def against(self, known: Mapping[str, Version | None]) -> dict[str, Version | None]:
        """Return the versions that differ from the `known` ones, by key. A session that has gone has None."""
        changed: dict[str, Version | None] = {key: now for key, now in self.versions.items() if known.get(key) != now}
        candidates = known if self.checked is None else self.checked
        return changed | {key: None for key in candidates if key not in self.versions and key in known}
