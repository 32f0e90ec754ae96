"""The parts of a message."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, ValidationInfo, model_validator

from eventsink.events.base import STORED, Model, Name

SideEffect = Literal["read_only", "mutating", "external"]


class Text(Model):
    type: Literal["text"] = "text"
    text: str


class Thinking(Model):
    type: Literal["thinking"] = "thinking"
    thinking: str
    signature: str | None = None


class ToolCall(Model):
    type: Literal["tool_call"] = "tool_call"
    id: Name
    name: str
    arguments: Any = None
    side_effect: SideEffect | None = Field(
        default=None, description="Unknown is treated as `external`: unsafe to repeat."
    )


class Image(Model):
    """An image given by one of `data` (base64), `url` or `path`."""

    type: Literal["image"] = "image"
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    path: str | None = None


class Extension(Model):
    """Any other content, under a name of the sender's choice."""

    type: Literal["extension"] = "extension"
    name: str
    data: Any = None


class UnknownBlock(Model):
    """A block that a newer eventsink wrote."""

    type: str

    @model_validator(mode="before")
    @classmethod
    def _only_when_stored(cls, value: Any, info: ValidationInfo) -> Any:
        if info.context != STORED and not isinstance(value, cls):
            raise ValueError(f"a block's type must be one of {', '.join(BLOCK_TYPES)}")
        return value


BLOCK_TYPES = ("text", "thinking", "tool_call", "image", "extension")


def _block_type(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else getattr(block, "type", None)
    return str(kind) if kind in BLOCK_TYPES else "type"


Block = Annotated[
    Annotated[Text, Tag("text")]
    | Annotated[Thinking, Tag("thinking")]
    | Annotated[ToolCall, Tag("tool_call")]
    | Annotated[Image, Tag("image")]
    | Annotated[Extension, Tag("extension")]
    | Annotated[UnknownBlock, Tag("type")],
    Discriminator(_block_type),
]
