"""This module holds what all events share: the base classes, new uuids, and the errors for invalid fields."""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

from blake3 import blake3
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from eventsink.errors import InvalidEventError

Name = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Tags = dict[str, str]

LOG_FIELDS = frozenset({"seq", "more", "hash"})
STORED = "stored"  # the validation context of records, which may hold what a newer eventsink wrote

_UUID7_BITS = 0x7 << 76 | 0b10 << 62
_UUID7 = re.compile(r"([0-3][0-9a-f]{7})-([0-9a-f]{4})-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}")

_random = random.Random()  # not the shared one, which programs seed
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def new_uuid() -> str:
    """Return a new UUIDv7. Its twelve spare bits hold the fraction of the millisecond, so later ones sort later."""
    ticks = time.time_ns() * 4096 // 1_000_000
    digits = (ticks >> 12 << 80 | (ticks & 0xFFF) << 64 | _UUID7_BITS | _random.getrandbits(62)).to_bytes(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def uuid_time(uuid: str) -> datetime | None:
    """Return when a UUIDv7 was made, or None for any other text."""
    match = _UUID7.fullmatch(uuid)
    return match and datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=int(match[1] + match[2], 16))


def derived_uuid(uuid: str, name: str) -> str:
    """Return the uuid of the record called `name` that goes with the record `uuid`. It is the same every time."""
    return f"{uuid if len(uuid) <= 900 else blake3(uuid.encode(errors='replace')).hexdigest()}:{name}"


now = partial(datetime.now, UTC)


class Model(BaseModel):
    """A model is an immutable event, or a part of one.

    Its constructor refuses unknown fields, since they are typos. One that is read from a log keeps them, since a newer
    eventsink may have written them.
    """

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, hide_input_in_errors=True)

    if not TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None:
            if not LOG_FIELDS.isdisjoint(fields) and isinstance(self, Event):
                raise InvalidEventError("An event cannot set seq, more or hash: the log assigns them. Leave them out.")
            try:
                self.__pydantic_validator__.validate_python(fields, self_instance=self, extra="forbid")
            except ValidationError as error:
                raise invalid_event(type(self).__name__, error) from None

        # This tells pydantic not to send its own validation through this constructor.
        __init__.__pydantic_base_init__ = True


class Event(Model):
    """An event is something that happened in a session. Every event has these fields, and takes them by keyword.

    Attributes:
        type: The kind of event, as the log spells it. Each subclass sets it.
        uuid: Any text that is unique in the session; a new UUIDv7 by default. An event sent twice is stored once.
        parent_uuid: The event that this one follows. For a message or tool result, the writer fills in the previous
            one in its lane.
        ts: When it happened, with a time zone; now by default.
        agent_id: The lane, which is one agent's own conversation: None for the main agent, else a subagent's id.
        agent: The agent's name, which parallel subagents may share.
        native: The runtime's own payload, kept exactly.
        native_format: The name of the runtime or API whose payload `native` is.
        lookup_keys: Strings by which `EventStore.locate` finds the event without its session's id.
        inherited: Whether this is a copy of an event that is counted elsewhere, so that it adds to no total.
        altered: Whether a value that JSON cannot carry was replaced by a substitute.
        seq: The record's number in its log, from 1. Only an event that was read from a log has it.
        hash: The record's hash. Only an event that was read from a log has it.
    """

    type: str
    uuid: Name = Field(default_factory=new_uuid)
    parent_uuid: Name | None = None
    ts: AwareDatetime = Field(default_factory=now)
    agent_id: Name | None = Field(default=None, description="The lane: none for the main agent, else a subagent's id.")
    agent: str | None = Field(default=None, description="The agent's name, which parallel subagents may share.")
    native: Any = Field(default=None, description="The runtime's own payload, kept exactly.")
    native_format: str | None = Field(default=None, description="Whose payload `native` is.")
    lookup_keys: list[Name] | None = Field(default=None, description="Finds the event without its session's id.")
    inherited: bool | None = Field(default=None, description="A copy of what is counted elsewhere; adds to no total.")
    altered: bool | None = Field(
        default=None, description="A value that JSON cannot carry was replaced by a substitute."
    )

    seq: int | None = Field(default=None, exclude=True)
    hash: str | None = Field(default=None, exclude=True, repr=False)

    def replace(self, **changes: Any) -> Self:
        """Return a copy, with the same uuid, that has the fields in `changes`. Unlike `model_copy`, check them."""
        copy = self.model_copy()
        try:
            for name, value in changes.items():
                self.__pydantic_validator__.validate_assignment(copy, name, value, extra="forbid")
        except ValidationError as error:
            raise invalid_event(type(self).__name__, error) from None
        return copy


def invalid_event(name: str, error: ValidationError) -> InvalidEventError:
    """Return an error that says which fields are wrong. It does not quote them, since they may hold a secret."""
    problems = error.errors(include_url=False, include_input=False)
    # A union fails once per branch. The branch that got furthest is the one that was meant.
    furthest: dict[object, Mapping[str, Any]] = {}
    for problem in problems:
        field = problem["loc"][:1]
        if field not in furthest or len(problem["loc"]) > len(furthest[field]["loc"]):
            furthest[field] = problem
    detail = "; ".join(map(_describe, furthest.values()))
    return InvalidEventError(f"Invalid {name}: {detail}. Correct the event and send it again.")


def _describe(problem: Mapping[str, Any]) -> str:
    parts = [str(part) for part in problem["loc"] if part != "str" and "[" not in str(part)]
    if parts[:1] == ["content"] and len(parts) > 3:
        del parts[2]  # the block's type, which pydantic adds
    path = ".".join(parts)
    if problem["type"] in ("extra_forbidden", "no_such_attribute"):
        return f"unknown field {path!r}"
    message: str = problem["msg"].removeprefix("Value error, ")
    return f"{path}: {message[:1].lower()}{message[1:]}" if path else message
