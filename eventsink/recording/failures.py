"""This module decides whether a model request that raised may have been billed."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.events.requests import RequestStatus
from eventsink.recording.audit import exit_status
from eventsink.recording.litellm_streams import is_litellms

# With these statuses a proxy or a timeout gave up, and the model behind it may have gone on working.
_UNCERTAIN_STATUSES = frozenset({408, 499, 502, 504, 520, 524})
# These are matched by name, since each HTTP client has its own classes.
_NEVER_SENT = frozenset({"ConnectError", "ConnectTimeout", "PoolTimeout", "ConnectionRefusedError"})
_NEVER_SENT |= {"ConnectTimeoutError", "EndpointConnectionError", "NoCredentialsError"}  # botocore's
_NEVER_SENT |= {f"ClientConnector{kind}Error" for kind in ("", "DNS", "SSL", "Certificate")}  # aiohttp's
_NEVER_SENT |= {"ConnectionTimeoutError"}  # aiohttp's too, and only for a connection that is being made
_MAX_CAUSES = 10


def request_status(error: BaseException, has_output: bool) -> RequestStatus:
    """Return how a request ended that raised `error`. `has_output` says whether any of its response had come."""
    if exit_status(error) == "interrupted":
        return "interrupted"
    return "refused" if not has_output and any(map(_was_refused, causes(error))) else "error"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and then those that it was raised from, since runtimes wrap the errors of clients and hooks."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__


def _was_refused(error: BaseException) -> bool:
    sources = [(error, "status_code"), (getattr(error, "response", None), "status_code")]
    if type(error).__module__.startswith(("google.", "urllib.")):  # aiohttp gives a cut-off body the code 400
        sources.append((error, "code"))
    status = next((value for source, name in sources if type(value := getattr(source, name, None)) is int), None)
    if status is None and isinstance(response := getattr(error, "response", None), dict):  # as botocore has it
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if status == 500 and is_litellms(error):  # it says so of a lost connection too
        return False
    return is_refusal(status, type(error).__name__)


def is_refusal(status: int | None, error_name: str) -> bool:
    """Return whether a request cost nothing, given its HTTP status if it has one, and the class name of its error."""
    if status is None:
        return error_name in _NEVER_SENT
    return 400 <= status < 600 and status not in _UNCERTAIN_STATUSES
