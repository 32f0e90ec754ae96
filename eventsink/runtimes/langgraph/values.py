"""This module encodes graph state as readable `native` data, so that redaction reaches all of it.

A value that is not plain data is encoded as a tag: a dict with a single key that starts with `@`.
"""

from __future__ import annotations

import copy
from base64 import b64decode, b64encode
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send

RUNTIME = "langgraph"
ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_ANY_KEYS = ormsgpack.OPT_NON_STR_KEYS


class ValueCodec:
    """A value codec leaves plain data as it is, and passes any other object through LangGraph's serializer."""

    def __init__(self, serde: SerializerProtocol) -> None:
        self.serde = serde

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is list or kind is tuple:
            return kind(map(self.encode, value))
        if kind is dict and all(type(key) is str for key in value):
            return _escaped({key: self.encode_field(key, item) for key, item in value.items()})
        # These two can carry a whole conversation, which must not be hidden in the serializer's output.
        if kind is Send:
            shell = copy.copy(value)
            shell.arg = None
            return {"@send": [self.serialize(shell), self.encode(value.arg)]}
        if isinstance(value, tuple) and getattr(value, "_fields", None) == ("value",):  # a DeltaChannel's snapshot
            return {"@boxed": [self.serialize(kind(None)), self.encode(value[0])]}
        return self.serialize(value)

    def encode_field(self, name: str, value: Any) -> Any:
        return self.encode(value)

    def serialize(self, value: Any) -> Any:
        kind, data = self.serde.dumps_typed(value)
        return {"@msgpack": _unpack(data)} if kind == "msgpack" else {"@serialized": [kind, b64encode(data).decode()]}

    def decode(self, data: Any) -> Any:
        kind = type(data)
        if kind is list or kind is tuple:
            return kind(map(self.decode, data))
        if kind is not dict:
            return data
        if tag := tag_of(data):
            return self.decode_tag(tag, data[tag])
        return {key: self.decode(item) for key, item in data.items()}

    def decode_tag(self, tag: str, data: Any) -> Any:
        if tag == "@dict":
            return {data[0]: self.decode(data[1])}
        if tag == "@msgpack":
            return self.serde.loads_typed(("msgpack", _pack(data)))
        if tag == "@serialized":
            return self.serde.loads_typed((data[0], b64decode(data[1])))
        shell, inner = map(self.decode, data)
        if tag == "@send":
            shell.arg = inner
            return shell
        return shell._make([inner]) if isinstance(shell, tuple) else {"value": inner}  # type: ignore[attr-defined]


class LenientValueCodec(ValueCodec):
    """This codec accepts objects that cannot be serialized. The handler uses it, so that they do not fail a run."""

    def serialize(self, value: Any) -> Any:
        try:
            return super().serialize(value)
        except TypeError:
            return value  # the log stores a marked substitute


def tag_of(data: dict[Any, Any]) -> str | None:
    key = next(iter(data)) if len(data) == 1 else None
    return key if type(key) is str and key.startswith("@") else None


def _escaped(mapping: dict[str, Any]) -> dict[str, Any]:
    return {"@dict": [tag, mapping[tag]]} if (tag := tag_of(mapping)) else mapping


def _unpack(data: bytes) -> Any:
    """Decode MessagePack into plain data, with each extension as a tuple of its code and its decoded contents.

    MessagePack has no tuple values, so this is not ambiguous. LangGraph's extensions all hold MessagePack.
    """
    return ormsgpack.unpackb(data, ext_hook=lambda code, inner: (code, _unpack(inner)), option=_ANY_KEYS)


def _pack(tree: Any) -> bytes:
    def restore(node: Any) -> Any:
        if isinstance(node, tuple):
            return ormsgpack.Ext(node[0], _pack(node[1]))
        if isinstance(node, dict):
            return {key: restore(item) for key, item in node.items()}
        return list(map(restore, node)) if isinstance(node, list) else node

    return ormsgpack.packb(restore(tree), option=_ANY_KEYS)
