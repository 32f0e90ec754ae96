"""Each check yields what is wrong in one place. No operation may be running."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from eventsink import DamagedLogError, EventStore, ToolAudit
from together.history import BACKUP, BROKER, CENTRE, HOST, MARKER, PERSON, marker

_SUCCESSOR = re.compile(r"@[0-9a-f]{12}$")  # the centre adds this to the id of a log that follows a deleted one


def problems(world):
    roots = HOST, BACKUP, CENTRE
    places_of = {  # the first two look before any cache is refreshed
        erased_text: (*roots, BROKER),
        hidden_ids: (HOST, BACKUP),
        erased_hits: (HOST, CENTRE),
        damaged_logs: roots,
        lost_text: roots,
        wrong_totals: roots,
        wrong_refunds: (HOST,),
    }
    return [
        f"{check.__name__} in {place}: {problem}"
        for check, places in places_of.items()
        for place in places
        for problem in check(world.history, place, world.folder / place)
    ]


def erased_text(history, place, root):
    """No file has a text or a tag that was erased."""
    erased = {each.number: each for each in history.writes() if history.must_lack(place, each)}
    kept = {marker(number, PERSON) for number, each in erased.items() if not history.must_lack(place, each, tag=True)}
    for name, data in _files(root):
        if found := {each[0].decode() for each in MARKER.finditer(data) if int(each[1]) in erased} - kept:
            yield f"{name} has {sorted(found)}"


def hidden_ids(history, place, root):
    """No file has a hidden id, in its name or its content."""
    spellings = {spelling for each in history.hidden_ids for spelling in (each, quote(each))}
    for name, data in _files(root) if spellings else ():
        yield from (f"{name} has {each}" for each in spellings if each in name or each.encode() in data)


def erased_hits(history, place, root):
    """No search finds an erased text. The index is compressed, so its bytes do not show that."""
    erased = [text for each in history.writes() if history.must_lack(place, each) for text in each.texts]
    with EventStore(root) as store:
        yield from (text for text in erased if store.search(text))


def damaged_logs(history, place, root):
    """Kills leave no damage, and what decayed on the host has been repaired."""
    with EventStore(root) as store:
        yield from (str(each) for each in store.verify() if not each.ok)


def lost_text(history, place, root):
    """A reader gets every text that was acknowledged and not deleted."""
    readable = set()
    for each_root in {log.parents[2] for log in root.rglob("events.jsonl")}:  # the centre has roots within its root
        with EventStore(each_root) as store:
            for meta in store.sessions():
                with suppress(DamagedLogError):
                    events = repr(list(store.session(meta.id).events())).encode()
                    readable |= {(_SUCCESSOR.sub("", meta.id), found[0].decode()) for found in MARKER.finditer(events)}
    for write in history.writes():
        if write.is_done and history.must_hold(place, write):
            texts = write.texts - history.damaged_texts
            yield from (text for text in texts if (write.sessions[0], text) not in readable)


def wrong_totals(history, place, root):
    """No operation is billed above its ledger. One that is billed less is marked, unless its spend was deleted."""
    with EventStore(root) as store:
        report = store.costs("tag:operation")
    rows = {row.keys["tag:operation"]: row.cost for row in report.rows}
    for write in history.writes():
        cost = rows.pop(str(write.number), None)
        billed = (cost.input_tokens, cost.cache_read_tokens, cost.output_tokens) if cost else (0, 0, 0)
        ledger = tuple(map(sum, zip((0, 0, 0), *write.ledger, strict=True)))
        is_marked = bool(cost and (cost.lower_bound_requests or cost.unpriced_requests))
        is_marked |= any(each.session_id == write.sessions[0] for each in report.uncounted)
        # A strict run stores each request before it is sent, so its spend is on record even if it is killed.
        is_on_record = write.is_done or (write.name != "emit" and not write.options["lenient"])
        if any(ours > theirs for ours, theirs in zip(billed, ledger, strict=True)):
            yield f"operation {write.number} is billed {billed}, above {ledger}"
        elif billed != ledger and not is_marked and is_on_record and history.must_hold(place, write, spend=True):
            yield f"operation {write.number} is billed {billed} of {ledger}, with no mark"
    yield from (f"{cost} belongs to no operation" for cost in rows.values())


def wrong_refunds(history, place, root):
    """No call has run twice, and the audit has each that ran."""
    refunds = Counter((root.parent / "refunds").read_text().split())
    yield from (f"{phone} ran {times} times" for phone, times in refunds.items() if times > 1)
    with EventStore(root) as store:
        audited = {found[0].decode() for found in MARKER.finditer(repr(list(ToolAudit(store).calls())).encode())}
    for phone in refunds.keys() - audited:
        asked = history.operations[int(MARKER.match(phone.encode())[1])]
        if history.must_hold(place, asked) and (asked.is_done or not asked.options["lenient"]):
            yield f"{phone} ran, and is not in the audit"


def _files(root):
    for folder, _, names in os.walk(root):  # an idle worker may be replacing a `meta.json` meanwhile
        for path in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):
                yield str(path.relative_to(root)), path.read_bytes()
