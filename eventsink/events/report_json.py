"""Reports become JSON here, with money and times spelt as a log spells them."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from eventsink.events.values import Json, format_decimal, format_time


def report_json(report: Any, *properties: str) -> Json:
    """Return a dataclass's public fields, and then the named `properties`, as a JSON object.

    A decimal becomes exact text, a time becomes UTC text and a set becomes a sorted list. A nested object that has its
    own `to_json` is converted by that.
    """
    names = [field.name for field in fields(report) if not field.name.startswith("_")]
    return {name: _convert(getattr(report, name)) for name in (*names, *properties)}


def _convert(value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case Decimal():
            return format_decimal(value)
        case datetime():
            return format_time(value)
        case list() | tuple():
            return [_convert(item) for item in value]
        case set():
            return _convert(sorted(value))
        case dict():
            return {name: _convert(item) for name, item in value.items()}
    if hasattr(value, "to_json"):
        return value.to_json()
    return report_json(value) if is_dataclass(value) else value
