"""eventsink's own log lines. They go to the standard `eventsink` logger and never hold event content."""

from __future__ import annotations

import logging
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger


@cache
def _logger() -> BoundLogger:
    import structlog  # slow to import, and most processes never log

    # Wrapped explicitly: structlog's global configuration belongs to the host program.
    renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.stdlib.BoundLogger(
        logging.getLogger("eventsink"), processors=[structlog.stdlib.filter_by_level, renderer], context={}
    )


def warn(message: str, **facts: object) -> None:
    _logger().warning(message, **facts)
