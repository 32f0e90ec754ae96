"""A block is one part of a message's content."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, ValidationInfo, model_validator

from eventsink.events.base import STORED, Model, Name

SideEffect = Literal["read_only", "mutating", "external"]
ALL_ARGUMENTS = "*"


class Text(Model):
    """This block holds plain text.

    Attributes:
        text: The text itself.
    """

    type: Literal["text"] = "text"
    text: str


class Thinking(Model):
    """This block holds a model's reasoning.

    Attributes:
        thinking: The reasoning, as text.
        signature: The provider's signature of it, which the provider needs when the block is sent back.
    """

    type: Literal["thinking"] = "thinking"
    thinking: str
    signature: str | None = None


class ToolCall(Model):
    """This block is a model's request to run a tool. A `ToolResult` answers it.

    Attributes:
        id: The call's id, which its result gives as `tool_call_id`.
        name: The tool's name.
        arguments: The arguments, usually as a mapping.
        side_effect: What running it does: `read_only`, `mutating` or `external`. None counts as `external`, which is
            unsafe to repeat.
        masked: The names of the arguments that redaction changed, or `*` for all. The writer assigns it.
    """

    type: Literal["tool_call"] = "tool_call"
    id: Name
    name: str
    arguments: Any = None
    side_effect: SideEffect | None = None
    masked: list[str] | None = None


class Image(Model):
    """This block holds an image, which is given by one of `data`, `url` and `path`.

    Attributes:
        media_type: The image's media type, such as `image/png`.
        data: The image's bytes in base64.
        url: The address of the image.
        path: The path of the image's file.
    """

    type: Literal["image"] = "image"
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    path: str | None = None


class Extension(Model):
    """This block holds content of any other kind.

    Attributes:
        name: A name for the kind of content, which the sender chooses.
        data: The content, which may be any value.
    """

    type: Literal["extension"] = "extension"
    name: str
    data: Any = None


class UnknownBlock(Model):
    """This block has a `type` that only a newer eventsink knows. Its other fields are in `model_extra`."""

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
