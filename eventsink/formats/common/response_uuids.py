"""A response uuid names one API response, whichever sessions hold a copy of its usage.

Programs copy history when they fork a session. Importers give every copy of a response the same uuid, so that an import
can find the copies and charge only one of them. These uuids are stored, so their form must never change.
"""

RESPONSE_PREFIX = "response:"


def response_uuid(identity: str) -> str:
    """Return the uuid for the usage of the response that `identity` names in every session."""
    return RESPONSE_PREFIX + identity


def is_response_uuid(uuid: str) -> bool:
    """Return whether `response_uuid` made this uuid."""
    return uuid.startswith(RESPONSE_PREFIX)
