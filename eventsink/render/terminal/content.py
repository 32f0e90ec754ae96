"""This module turns stored values into printable text, and folds them when they are long."""

from __future__ import annotations

from typing import Any, NamedTuple

from rich.text import Text

from eventsink import events as ev
from eventsink.render.text import as_json, one_line, plural, printable

_SIGNATURE = 100


class Fold(NamedTuple):
    """A fold says how much text is kept: lines from the start and from the end, and characters of each line."""

    head: int
    tail: int
    width: int


SPEECH, SUMMARY, OUTPUT, ASIDE = Fold(150, 30, 5000), Fold(20, 5, 1000), Fold(6, 3, 240), Fold(4, 0, 320)


def folded(text: str, fold: Fold | None, style: str = "") -> Text:
    """Return text with its middle lines left out. The end is kept, since failures tend to be there."""
    lines = text.rstrip("\r\n").replace("\r\n", "\n").split("\n")
    if fold:
        hidden = len(lines) - fold.head - fold.tail
        if hidden > 1:
            lines[fold.head : fold.head + hidden] = [f"… {plural(hidden, 'more line')} (--full)"]
        lines = [_cut(line, fold.width) for line in lines]
    return Text(printable("\n".join(lines)), style)


def _cut(line: str, width: int) -> str:
    return line if len(line) <= width + 40 else f"{line[:width]}… {len(line) - width:,} more characters (--full)"


def signature(call: ev.ToolCall) -> str:
    """Return the call on one line, cut if it is long."""
    return one_line(_whole_signature(call)[: _SIGNATURE + 1], _SIGNATURE)


def long_arguments(call: ev.ToolCall) -> list[str]:
    """Return each argument as `name: value`, with text unquoted. Return none if the `signature` shows them all."""
    whole = _whole_signature(call)
    if len(whole) <= _SIGNATURE and len(one_line(whole)) <= _SIGNATURE:
        return []
    if not isinstance(call.arguments, dict):
        return [_plain(call.arguments)]
    return [
        f"{name}: " + _plain(value).removesuffix("\n").replace("\n", "\n  ") for name, value in call.arguments.items()
    ]


def _whole_signature(call: ev.ToolCall) -> str:
    if isinstance(call.arguments, dict):
        return f"{call.name}({', '.join(f'{name}={as_json(value)}' for name, value in call.arguments.items())})"
    return f"{call.name}({'' if call.arguments is None else as_json(call.arguments)})"


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def attachment(block: ev.Block) -> str:
    """Return the placeholder for a block that a terminal cannot show."""
    if isinstance(block, ev.Image):
        return f"[image: {block.url or block.path or block.media_type or 'embedded'}]"
    if isinstance(block, ev.Extension):
        return f"[{block.name}]" + ("" if block.data is None else f" {as_json(block.data)}")
    return f"[{block.type}] {as_json(block.model_extra)}"


def output_of(result: ev.ToolResult) -> str:
    blocks = result.content
    if isinstance(blocks, list) and blocks and all(isinstance(b, ev.Text | ev.Image | ev.Extension) for b in blocks):
        return "\n".join(block.text if isinstance(block, ev.Text) else attachment(block) for block in blocks)
    return result.text or (result.audit and result.audit.error) or ""
