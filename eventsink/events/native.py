"""This reversible encoding keeps an event's `native` payload exact where plain JSON would change it."""

from __future__ import annotations

import math
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from itertools import repeat
from typing import Any
from uuid import UUID

from eventsink.events.values import MAX_DEPTH, MAX_INT_BITS, Converter, is_encodable, too_deep

_AS_TEXT: dict[type, tuple[str, Callable[[Any], str], Callable[[str], Any]]] = {
    str: (
        "$str",
        lambda text: text.encode("unicode_escape").decode(),
        lambda text: text.encode().decode("unicode_escape"),
    ),
    bytes: ("$bytes", lambda data: b64encode(data).decode(), b64decode),
    bytearray: ("$bytearray", lambda data: b64encode(data).decode(), lambda text: bytearray(b64decode(text))),
    float: ("$float", repr, float),
    int: ("$int", hex, lambda text: int(text, 16)),
    Decimal: ("$decimal", str, Decimal),
    UUID: ("$uuid", str, UUID),
    datetime: ("$datetime", datetime.isoformat, datetime.fromisoformat),
    date: ("$date", date.isoformat, date.fromisoformat),
    time: ("$time", time.isoformat, time.fromisoformat),
}
_AS_LIST: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset", dict: "$dict"}

_FROM_TEXT = {tag: parse for tag, _, parse in _AS_TEXT.values()}
_FROM_LIST = {tag: kind for kind, tag in _AS_LIST.items()}


def is_json(value: Any, depth: int = 2) -> bool:
    """Return whether a value comes back from JSON exactly as it is."""
    kind = type(value)
    if kind is str:
        return is_encodable(value)
    if kind is dict or kind is list:
        if depth > MAX_DEPTH:
            raise too_deep()
        if kind is dict and not all(map(_is_key, value)):
            return False
        return all(map(is_json, value.values() if kind is dict else value, repeat(depth + 1)))
    if kind is int:
        return bool(value.bit_length() <= MAX_INT_BITS)
    return value is None or kind is bool or (kind is float and math.isfinite(value))


def encode_native(value: Any, converter: Converter, depth: int = 2) -> Any:
    """Encode a value as JSON, with a tag on each part that JSON cannot carry.

    An object of a class that has no tag cannot be restored, so it gets a substitute.
    """
    kind = type(value)
    if kind is not list and kind not in _AS_LIST:
        if is_json(value):
            return value
        if kind in _AS_TEXT:
            tag, spell, _ = _AS_TEXT[kind]
            return {tag: spell(value)}
        converter.altered = True
        return encode_native(converter.convert(value, depth), converter, depth)
    if depth > MAX_DEPTH:
        raise too_deep()
    if kind is list:
        return [encode_native(item, converter, depth + 1) for item in value]
    if kind is dict and all(map(_is_key, value)) and _tag_of(value) is None:
        return {key: encode_native(item, converter, depth + 1) for key, item in value.items()}
    items = [list(pair) for pair in value.items()] if kind is dict else list(value)
    encoded = encode_native(items, converter, depth + 1)
    return {_AS_LIST[kind]: sorted(encoded, key=repr) if isinstance(value, set | frozenset) else encoded}


def decode_native(value: Any) -> Any:
    if isinstance(value, list):
        return [decode_native(item) for item in value]
    if not isinstance(value, dict):
        return value
    tag = _tag_of(value)
    if tag is None:
        return {key: decode_native(item) for key, item in value.items()}
    if tag in _FROM_TEXT:
        return _FROM_TEXT[tag](value[tag])
    items = decode_native(value[tag])
    try:
        return _FROM_LIST[tag](items)
    except TypeError:  # a key or member was replaced by a substitute that cannot be hashed
        return items


def _is_key(key: Any) -> bool:
    return type(key) is str and is_encodable(key)


def _tag_of(mapping: dict[str, Any]) -> str | None:
    key = next(iter(mapping)) if len(mapping) == 1 else None
    return key if key in _FROM_TEXT or key in _FROM_LIST else None
