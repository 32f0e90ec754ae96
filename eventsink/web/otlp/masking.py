"""This module masks the secrets in a span before the spool or a session has it, for `serve --redact`."""

from __future__ import annotations

import json
from ast import literal_eval
from contextlib import suppress
from typing import Any

from eventsink.events.redaction import MASK, is_secret_name, mask_secrets
from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry.emitters import CONVERSATION_IDS

_WITH_TEXT = ("name", "message", "attributes", "events", "resource", "outline")


def masked(span: Json) -> Json:
    """Return a span or log record of the spool without its secrets. Its ids stay, so a repeat is still known."""
    if "masked" in span or "erased" in span:
        return span
    changed = {name: _masked(span[name]) for name in _WITH_TEXT if name in span}
    for name in changed.keys() & {"attributes", "outline"}:  # masks in the place of these ids would merge sessions
        changed[name] |= {key: span[name][key] for key in CONVERSATION_IDS if key in span[name]}
    return span | changed | {"masked": True}


def _masked(value: Any, key: object = None) -> Any:
    if isinstance(value, str):
        return MASK if value and is_secret_name(key) else _masked_text(value)
    if isinstance(value, dict):
        return {_masked(name): _masked(item, name) for name, item in value.items()}
    return [_masked(item, key) for item in value] if isinstance(value, list | tuple) else value


def _masked_text(text: str) -> str:
    """Mask a text. Messages come as JSON or, from LiteLLM, as Python literals, in which keys name secrets too."""
    if text.lstrip().startswith(("[", "{")):
        for parse, write in ((json.loads, _as_json), (literal_eval, repr)):
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                changed = _masked(value := parse(text))
                if changed != value:
                    return write(changed)
                break
    return mask_secrets(text)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
