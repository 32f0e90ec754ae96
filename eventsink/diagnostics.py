"""eventsink's own log lines go to the standard `eventsink` logger. They never hold event content."""

from __future__ import annotations

import logging
from collections.abc import Callable, MutableMapping
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger

Progress = Callable[[int, int], object]  # it is called with how much is done, and the total


@cache
def _logger() -> BoundLogger:
    import structlog  # slow to import, and most processes never log

    # The logger is built here because structlog's global configuration belongs to the host program.
    return structlog.stdlib.BoundLogger(
        logging.getLogger("eventsink"), processors=[structlog.stdlib.filter_by_level, _render], context={}
    )


def _render(logger: object, method: str, entry: MutableMapping[str, Any]) -> str:
    message = entry.pop("event")
    return f"{message}: " + " ".join(f"{key}={value!r}" for key, value in entry.items())


def warn(message: str, **facts: object) -> None:
    _logger().warning(message, **facts)
