"""This module writes CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import IO

from eventsink.events.values import format_decimal
from eventsink.render.text import one_line

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # some spreadsheets take the full-width signs too


def write_csv(file: IO[str], header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe, so pass numbers as such."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, header))
    writer.writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        text = one_line(value)
        return f"'{text}" if _FORMULA.match(text) else text
    return format_decimal(value) if isinstance(value, Decimal) else value
