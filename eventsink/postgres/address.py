"""This module reads a `postgresql://` URL. No error here quotes the URL, since it may hold a password."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from eventsink.errors import InvalidArgumentError

_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<user>[^:@/]*)(?P<password>:[^@/]*)?@)?(?P<place>[^@?]*)(?:\?(?P<query>[^@]*))?",
    re.IGNORECASE,
)
_SCHEMA = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,49}")
_NUMBERS = {"pool_size": int, "timeout": float, "lease_seconds": float, "conflict": int}
_SECRETS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")


@dataclass(frozen=True)
class Address:
    """An address says where a store is. `conninfo` is for libpq, and `location` is the URL without any password.

    The other fields are eventsink's own parameters, which `docs/postgresql.md` explains.
    """

    conninfo: str = field(repr=False)
    location: str
    schema: str = "eventsink"
    pool_size: int = 8
    timeout: float = 10.0
    lease_seconds: float = 8.0
    conflict: int = 0

    @classmethod
    def parse(cls, url: str) -> Self:
        if not (match := _URL.fullmatch(url.strip())):
            raise InvalidArgumentError(
                "The PostgreSQL URL cannot be read. Write it as postgresql://user:password@host/database, and "
                "percent-encode any @ or / in the password (as %40 and %2F). Pass it as text, and not as a Path."
            )
        pairs = {unquote(each.partition("=")[0]): each for each in (match["query"] or "").split("&") if each}
        own = {name: unquote(pairs.pop(name).partition("=")[2]) for name in ("schema", *_NUMBERS) if name in pairs}
        schema = own.pop("schema", cls.schema)
        if not _SCHEMA.fullmatch(schema):
            raise InvalidArgumentError(
                "The schema in the PostgreSQL URL must be up to 50 small letters, digits and underscores, and must not "
                "begin with a digit or pg_."
            )
        user = match["user"] or ""
        conninfo = _url(user + (match["password"] or ""), match["place"], list(pairs.values()))
        try:
            conninfo_to_dict(conninfo)
        except (psycopg.Error, ValueError):
            conninfo = ""  # raised outside this block, so that libpq's message is not attached
        if not conninfo:
            raise InvalidArgumentError(
                "The PostgreSQL URL has an unknown parameter or a bad % escape. It takes libpq's parameters, and "
                "schema, pool_size, timeout and lease_seconds."
            )
        shown = [each for name, each in pairs.items() if name not in _SECRETS]
        shown += [] if schema == cls.schema else [f"schema={schema}"]
        numbers = {name: _positive(name, text) for name, text in own.items()}
        return cls(conninfo, _url(user, match["place"], shown), schema, **numbers)  # type: ignore[arg-type]


def _url(login: str, place: str, parameters: list[str]) -> str:
    return f"postgresql://{login}{'@' * bool(login)}{place}{'?' * bool(parameters)}{'&'.join(parameters)}"


def _positive(name: str, text: str) -> float:
    try:
        number: float = _NUMBERS[name](text)
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        raise InvalidArgumentError(f"{name} in the PostgreSQL URL must be a number above 0.")
    return number
