"""These functions make the addresses that screens link to."""

from __future__ import annotations

from urllib.parse import quote, urlencode


def address(path: str, /, **parameters: object) -> str:
    """Return a path with a query. A list repeats its parameter, and None leaves it out."""
    given = {name: value for name, value in parameters.items() if value is not None}
    query = urlencode(given, doseq=True, safe=":*", errors="replace")
    return f"{path}?{query}" if query else path


def session_address(session_id: str, seq: int | None = None, *, under: str = "/sessions", **parameters: object) -> str:
    """Return the address of a session, at the record `seq` if one is given."""
    if session_id in (".", "..") or not session_id.isprintable():  # a browser or a router would change the path
        path, parameters = f"{under}/", parameters | {"id": session_id}
    else:
        path = f"{under}/{quote(session_id, safe='')}"
    return address(path, **parameters, at=seq) + ("" if seq is None else f"#r{seq}")
