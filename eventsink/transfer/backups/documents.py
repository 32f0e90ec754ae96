"""This module copies what a restore needs of the documents beside the logs."""

from __future__ import annotations

import json

from eventsink.billing.price_book import PRICE_FILE
from eventsink.billing.price_file import PriceFile
from eventsink.session.lineage import LINEAGES
from eventsink.session.uncounted import NOTES
from eventsink.storage.backend import Documents
from eventsink.transfer.backups.report import NotCopiedError


def update(copies: Documents, name: str, data: bytes | None) -> None:
    """Store a document unless it is gone or unchanged."""
    if data is not None and data != copies.read(name):
        copies.write(name, data)


def read_positions(originals: Documents) -> dict[str, bytes | None]:
    """Return the documents that say how far the relay has got in each stream."""
    return {name: originals.read(name) for name in _names_in(originals, "relay") if name.endswith(".json")}


def copy_prices(originals: Documents, copies: Documents) -> None:
    if (data := originals.read(PRICE_FILE)) is not None:
        PriceFile.parse(data, originals.location(PRICE_FILE))
        update(copies, PRICE_FILE, data)
    elif copies.version(PRICE_FILE):
        advice = f"If that is meant, remove {copies.location(PRICE_FILE)}."
        raise NotCopiedError("missing", f"{originals.location(PRICE_FILE)} is gone. {advice}")


def copy_relay_notes(originals: Documents, copies: Documents, *, has_deletions: bool) -> None:
    """Copy the notes that mark a collector's reports as incomplete, and drop those that were dealt with or erased."""
    for folder in NOTES.values():
        names = _names_in(originals, folder)
        for name in set(_names_in(copies, folder)).difference(names):
            if has_deletions or originals.names("relay"):  # else they were lost with the rest
                copies.remove(name)
        for name in names:
            if copies.version(name) is None:
                update(copies, name, originals.read(name))


def copy_lineages(originals: Documents, copies: Documents) -> None:
    """Copy what a collector knows of logs that followed deleted ones. It is not in any log."""
    names = sorted({*_names_in(copies, LINEAGES), *_names_in(originals, LINEAGES)})
    unreadable = []
    for name in names:
        try:
            json.loads(data := originals.read(name) or b"")
            update(copies, name, data)
        except ValueError:
            unreadable.append(str(originals.location(name)))
    if unreadable:
        raise NotCopiedError("damaged", f"These files are damaged or gone: {', '.join(unreadable)}.")


def _names_in(documents: Documents, folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in documents.names(folder)]
