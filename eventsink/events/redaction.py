"""These functions mask secrets before an event is hashed. Removing one afterwards would break the hash chain."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from eventsink.events.base import Event
from eventsink.events.codec import from_record, to_draft
from eventsink.events.native import decode_native

MASK = "[REDACTED]"

# A token starts a word. In JSON held as text, the letter of an escape such as \n does not count as one.
_START = r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nrt]))"
_TOKENS = (
    r"sk-(?=[\w-]{0,200}[0-9A-Z])[\w-]{20,}",  # OpenAI, Anthropic, DeepSeek, OpenRouter
    r"[sr]k_(?:live|test)_\w{16,}|whsec_\w{24,}",  # Stripe
    r"gh[pousr]_\w{30,}|github_pat_\w{22,}|glpat-[\w-]{20,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,}",  # Google
    r"xox[abeoprs]-[\w-]{10,}|xapp-[\w-]{10,}",  # Slack
    r"(?:hf|gsk|npm|r8)_[A-Za-z0-9]{30,}|(?:xai|pplx)-[A-Za-z0-9]{30,}|pypi-AgE[\w-]{30,}",
    r"SG\.[\w-]{16,}+\.[\w-]{16,}",  # SendGrid
    r"eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*",  # JSON web token
)
_SECRET_NAME = (
    r"(?:api[_-]?key|secret(?:[_-]?access)?[_-]?key|private[_-]?key|(?<!page_)(?<!page)token|secret|passw(?:or)?d)"
)
# Group 1 of each pattern is the text before the secret, which stays.
_PATTERNS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        # A key that was cut short has no END line.
        r"()-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----"
        r'(?:[^-"\\]++|\\[^"]|-(?!----))*+(?:-----END [A-Z ]{1,50}-----)?',
        rf"(){_START}(?:{'|'.join(_TOKENS)})",
        r"""((?i:authorization)\\?["']?\s{0,3}[:=]\s{0,3}\\?["']?\w{4,8} )[\w.~+/=-]{8,}""",
        r"(\b[Bb]earer )[\w.~+/=-]{20,}",
        r"""(://[^\s:/@"']{0,100}:)[^\s/@"']{1,200}(?=@)""",
        rf"""((?i:{_SECRET_NAME})\\?["']?\s{{0,3}}[:=]\s{{0,3}}\\?["'])[^\s"'\\]{{6,}}""",
        rf"""((?i:{_SECRET_NAME})(?:=|:[ ]|[ ]=[ ]))(?=[^\s"'\\&(]{{0,200}}\d)[^\s"'\\&,;()\[]{{8,}}+(?![(\[])""",
    )
]
_SECRET_KEY = re.compile(rf"(?:{_SECRET_NAME}|authorization|cookie)\Z", re.IGNORECASE)
_STRUCTURE = frozenset({"type", "uuid", "ts", "native", "native_encoded"})


def redact_secrets(event: Event) -> Event:
    """Return a copy of `event` with common API keys, tokens, passwords and private keys masked.

    It covers every field, `native` included. Pass it as `redact=` to a sink or a writer.
    """
    return _rewrite(event, mask_secrets, masks_by_name=True)


def map_text(event: Event, change: Callable[[str], str]) -> Event:
    """Return a copy of `event` in which the function `change` has been applied to all text, keys and bytes included.

    Use it to build a `redact=` function of your own.
    """
    return _rewrite(event, change, masks_by_name=False)


def is_secret_name(key: object) -> bool:
    """Return whether a key such as `api_key` or `Authorization` says that its value is a secret."""
    return isinstance(key, str) and _SECRET_KEY.search(key[-40:]) is not None


def mask_secrets(text: str) -> str:
    if len(text) >= 10:
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{MASK}", text)
    return text


def _rewrite(event: Event, change: Callable[[str], str], *, masks_by_name: bool) -> Event:
    def walk(value: Any, key: Any = None) -> Any:
        if isinstance(value, str):
            return MASK if value and masks_by_name and is_secret_name(key) else change(value)
        if isinstance(value, bytes | bytearray):
            return type(value)(walk(value.decode(errors="surrogateescape"), key).encode(errors="surrogateescape"))
        if isinstance(value, dict):
            changed: dict[Any, Any] = {}
            for name, item in value.items():
                new_name = walk(name)
                while isinstance(new_name, str) and new_name in changed:
                    new_name += "_"
                changed[new_name] = walk(item, name)
            return changed
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)(walk(item, key) for item in value)
        return value

    # Work on the stored form, so that a secret inside an object's substitute is seen too.
    fields = to_draft(event).fields
    native = decode_native(fields["native"]) if fields.pop("native_encoded", False) else fields.get("native")
    return from_record(
        {name: value if name in _STRUCTURE else walk(value, name) for name, value in fields.items()}
        | {"native": walk(native)}
    )
