"""This module converts Python values to JSON. `docs/format.md` lists the substitutes for what JSON cannot carry."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from blake3 import blake3
from pydantic import BaseModel
from pydantic_core import SchemaSerializer, core_schema

from eventsink.errors import InvalidEventError, RecordTooLargeError
from eventsink.events.base import Model

Json = dict[str, Any]

EXACT = Context(prec=120)  # wider than any amount of money, whatever precision the host program has set
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EARLIEST, _LATEST = datetime(2, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
MAX_DEPTH = 128
MAX_INT_BITS = 14_000  # Python and pydantic parse integers of up to 4,300 digits

# These fields are declared as times or decimals, so they read back as they were given and need no substitute.
_TYPED_FIELDS = frozenset({"ts", "started_at", "finished_at", "made_at", "cost_usd", "fallback_usd"})
_spell_time = SchemaSerializer(core_schema.datetime_schema()).to_python
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False, check_circular=False)


def too_deep() -> RecordTooLargeError:
    return RecordTooLargeError(f"An event nests deeper than {MAX_DEPTH} levels, or contains itself. Flatten it.")


def is_time_ordered(uuid: str) -> bool:
    """Return whether a uuid looks like a UUIDv7, as eventsink's own are. Those sort by time."""
    return len(uuid) == 36 and uuid[14] == "7" and uuid[0] == "0"


def is_encodable(text: str) -> bool:
    """Return whether text can be encoded as UTF-8, which it cannot if it has a lone surrogate."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return False
    return True


def format_time(moment: datetime) -> str:
    """Spell a time as a log does: ISO 8601 in UTC, with six decimals."""
    if not _EARLIEST <= moment < _LATEST:  # there, a change of zone would overflow
        raise InvalidEventError("An event's time must lie in the years 2 to 9998. Correct it.")
    if moment.tzinfo is UTC and moment.microsecond:
        return _spell_time(moment, mode="json")  # type: ignore[no-any-return]  # the same text, three times as fast
    return moment.astimezone(UTC).isoformat("T", "microseconds")[:-6] + "Z"


def microseconds(moment: datetime) -> int:
    return (moment - EPOCH) // datetime.resolution


def format_decimal(number: Decimal) -> str:
    """Spell a number exactly in plain digits, with no exponent and no trailing zeros."""
    text = f"{number:f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


class Converter:
    """A converter copies values into JSON's types. `altered` says whether it had to use a substitute for any."""

    __slots__ = ("altered",)

    def __init__(self) -> None:
        self.altered = False

    def fields(self, model: Model, depth: int = 1) -> Json:
        fields = {}
        for name, value in model.__dict__.items():
            if value is None:
                continue
            if type(value) is str and value.isascii():
                fields[name] = value
            elif name in _TYPED_FIELDS:
                fields[name] = format_time(value) if isinstance(value, datetime) else format_decimal(value)
            elif name != "native":
                fields[name] = self.convert(value, depth + 1)
        if extra := model.__pydantic_extra__:
            fields.update(self.convert(extra, depth))
        return fields

    def convert(self, value: Any, depth: int = 1) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() or is_encodable(value) else self._substitute(value, depth)
        if value is None or kind is bool:
            return value
        if (kind is int and value.bit_length() <= MAX_INT_BITS) or (kind is float and math.isfinite(value)):
            return value
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(value, (list, tuple)):
            return [self.convert(item, depth + 1) for item in value]
        if kind is dict or isinstance(value, Mapping):
            return self._mapping(value, depth)
        if isinstance(value, Model):
            return self.fields(value, depth)
        return self._substitute(value, depth)

    def _mapping(self, mapping: Mapping[Any, Any], depth: int) -> Json:
        converted: Json = {}
        for key, value in mapping.items():
            name = key if type(key) is str and key.isascii() else self.convert(key, depth + 1)
            if name is not key or type(key) is not str:
                self.altered = True
                name = name if isinstance(name, str) else json.dumps(name)
                while name in converted or (name != key and name in mapping):
                    name += "_"
            converted[name] = self.convert(value, depth + 1)
        return converted

    def _substitute(self, value: Any, depth: int) -> Any:
        self.altered = True
        match value:
            case Enum():
                return self.convert(value.value, depth)
            case str():
                return value.encode(errors="backslashreplace").decode()
            case bytes() | bytearray() | memoryview():
                return bytes(value).decode(errors="backslashreplace")
            case float():
                return float(value) if math.isfinite(value) else json.dumps(value)
            case int():
                return int(value) if value.bit_length() <= MAX_INT_BITS else hex(value)
            case date() | time():
                return value.isoformat()
            case Decimal() | UUID() | PurePath():
                return self.convert(str(value))
            case set() | frozenset():
                return sorted((self.convert(item, depth + 1) for item in value), key=repr)
            case BaseModel():
                return self._mapping(dict(value), depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            shown = [field.name for field in dataclasses.fields(value) if field.repr]
            return self._mapping({name: getattr(value, name, None) for name in shown}, depth)
        try:
            return self.convert(repr(value))
        except Exception:
            return f"<{type(value).__qualname__}>"


def canonical_json(value: Any) -> str:
    """Return compact JSON with sorted keys, so that equal values give the same text."""
    return _CANONICAL.encode(Converter().convert(value))


def hash_arguments(arguments: Any) -> str:
    """Return the BLAKE3 hash of a tool call's `arguments`, in hex. The order of their keys plays no part."""
    return blake3(canonical_json(arguments).encode()).hexdigest()
