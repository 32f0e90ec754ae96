"""These functions format text, money and durations for every view."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from decimal import Decimal

from eventsink.billing.totals import CostTotals
from eventsink.formats.common.naming import first_words
from eventsink.projections.meta import SessionMeta
from eventsink.transcript.voices import typed_words

# Control codes, line separators, the marks that reverse text direction, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_CONTROL_BYTES = bytes(code for code in range(128) if _UNPRINTABLE.match(chr(code)))
_UUID_ENDING = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){2})-[0-9a-f]{4}-[0-9a-f]{12}\Z")


def printable(text: str) -> str:
    """Replace each character that a terminal would act on with a visible escape."""
    if text.isascii() and len(text.encode().translate(None, _CONTROL_BYTES)) == len(text):  # many times as fast
        return text
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str | None, width: int | None = None) -> str:
    line = printable(text or "").replace("\n", "\\n").replace("\t", " ")
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def gist(text: str, length: int = 160) -> str:
    """Return the start of a text, with each run of white space as one space."""
    line = " ".join(text[: 4 * length].split())
    return line if len(line) <= length else line[: length - 1].rstrip() + "…"


def facts(*parts: object) -> str:
    """Join the parts that are not empty into one line."""
    return " · ".join(str(part) for part in parts if part)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def title_of(meta: SessionMeta) -> str:
    """Return what to call a session in a list. It is empty if the session has no words.

    A session that nobody named is called by the start of its first prompt. Where that is a coding agent's markup, the
    title is what the person typed in that prompt, or else in the last one.
    """
    name, first = meta.name or "", meta.first_prompt or ""
    if first.startswith(name) and (words := typed_words(first)) != first:
        return first_words(words or meta.goal or typed_words(meta.last_prompt or ""))
    is_cut = name and name != first and first.startswith(name)
    return f"{name.rstrip()}…" if is_cut else name or meta.goal or ""


def heading_of(meta: SessionMeta, prompts: Iterable[str]) -> str:
    """Return a transcript's title. `prompts` are read only if the session has no name of its own."""
    if meta.name and not (meta.first_prompt or "").startswith(meta.name):
        return meta.name
    return next(filter(str.strip, map(typed_words, prompts)), "") or title_of(meta) or meta.id


def short_id(session_id: str) -> str:
    """Cut off the second half of a UUID that ends an id. What is left still names the session, as a prefix."""
    return _UUID_ENDING.sub(r"\1", session_id)


def details_of(meta: SessionMeta) -> dict[str, str | None]:
    """Return what tells a person which session an id stands for."""
    return {"name": title_of(meta) or None, "project": meta.project, "program": meta.program}


def decimal_places(amounts: Iterable[Decimal]) -> int:
    """Return the one precision in which to show amounts that stand together."""
    size = max(map(abs, amounts), default=0)
    return 2 if size >= 100 or not size else 4 if size >= Decimal("0.001") else 6


def dollars(amount: Decimal, places: int | None = None) -> str:
    """Format an amount, rounded for reading, but never to zero. `--json` has every digit."""
    size, sign = abs(amount), "-" if amount < 0 else ""
    if places is None:
        return f"{sign}${size:,.{decimal_places([amount])}f}"
    least = Decimal(1).scaleb(-places)
    return f"{sign}<${least}" if 0 < 2 * size <= least else f"{sign}${size:,.{places}f}"


def cost_label(cost: CostTotals, places: int | None = None) -> str:
    """Format a cost. An unknown price never reads as zero, and a sum that lacks something ends in a plus."""
    if cost.unpriced_requests and cost.unpriced_requests == cost.requests and not cost.cost_usd:
        return "unpriced"
    return dollars(cost.cost_usd, places) + ("+" if cost.unpriced_requests or cost.lower_bound_requests else "")


def cost_column(costs: Sequence[CostTotals]) -> list[str]:
    """Format costs with one precision, so that their digits line up when they are set flush right."""
    places = decimal_places(cost.cost_usd for cost in costs)
    labels = [cost_label(cost, places) for cost in costs]
    has_marks = any(label.endswith("+") for label in labels)
    return [f"{label} " if has_marks and not label.endswith("+") else label for label in labels]


def duration(span: timedelta) -> str:
    seconds = span.total_seconds()
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds // 60:.0f} min {seconds % 60:.0f} s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
