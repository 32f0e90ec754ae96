"""The PostgreSQL backend keeps each document as a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from eventsink.postgres.database import DURABLY, WITHOUT_SYNC, Database
from eventsink.postgres.leases import random_number
from eventsink.storage.version import Version

_FROM = "FROM {schema}.documents WHERE kind = %(kind)s AND owner = %(owner)s"
_NAMED = f"{_FROM} AND name = %(name)s"
_WRITE = """
    INSERT INTO {schema}.documents (kind, owner, name, data, revision)
    SELECT %(kind)s, %(owner)s, %(name)s, %(data)s, %(revision)s WHERE {commit} ON CONFLICT (kind, owner, name)
    DO UPDATE SET data = excluded.data, revision = excluded.revision, modified = now()"""


@dataclass(frozen=True)
class PostgresDocuments:
    """This implements `Documents`: the store's own, or those of one `kind` of the session whose key is `owner`."""

    database: Database
    kind: Literal["store", "pending", "unfinished"] = "store"
    owner: str = ""

    def location(self, name: str) -> str:
        return f"{self.database.address.location} (document {'/'.join(filter(None, (self.owner, name)))})"

    def read(self, name: str) -> bytes | None:
        return next((data for (data,) in self._run(f"SELECT data {_NAMED}", name)), None)

    def read_folder(self, folder: str) -> dict[str, bytes]:
        """Return every document under `folder` in one statement, by its name there."""
        rows = self._run(f"SELECT name, data {_FROM} AND starts_with(name, %(name)s)", prefix := f"{folder}/")
        return {name.removeprefix(prefix): data for name, data in rows}

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        statement = _WRITE.replace("{commit}", DURABLY if durable else WITHOUT_SYNC)
        self._run(statement, name, data=data, revision=random_number())

    def remove(self, name: str) -> None:
        self._run(f"DELETE {_NAMED} AND {DURABLY}", name)

    def names(self, folder: str = "") -> list[str]:
        first_part = "split_part(substr(name, length(%(name)s::text) + 1), '/', 1)"
        statement = f"SELECT DISTINCT {first_part} {_FROM} AND starts_with(name, %(name)s) ORDER BY 1"
        return [name for (name,) in self._run(statement, folder and f"{folder}/")]

    def version(self, name: str) -> Version | None:
        statement = f"SELECT length(data), (extract(epoch FROM modified) * 1e9)::bigint, revision {_NAMED}"
        return next((Version(*row) for row in self._run(statement, name)), None)

    def _run(self, statement: str, name: str, **more: object) -> list[Any]:
        return self.database.run(statement, {"kind": self.kind, "owner": self.owner, "name": name, **more})
