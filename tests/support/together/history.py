"""The history says what was done and in which order, and so what each place must hold and must not."""

import re
from dataclasses import dataclass, field
from itertools import count
from math import inf

MARKER = re.compile(rb"zq(\d+)[a-z]+qz")
HOST, BACKUP, BROKER, CENTRE = "host", "backup", "broker", "centre"
EVERYWHERE = "everywhere"
PERSON = "person"  # the name of a tag, and the kind of marker that is its value

tick = count(1).__next__


def marker(number, kind):
    """Return a word that stands only in one text of the operation with this number."""
    return f"zq{number}{kind}qz"


@dataclass
class Operation:
    """An operation is one call in a worker. Its times are ticks, so they say only what came before what.

    Attributes:
        sessions: The sessions that it may write or delete.
        handed_over: When eventsink is known to have had its first text. A later deletion erases all its texts.
        outcome: `done`, `failed` or `killed`. Only `done` acknowledges anything.
        texts: The markers that it has stored if it is done.
        ledger: The input, cached and output tokens of each response that it was billed for.
    """

    number: int
    name: str
    sessions: tuple
    options: dict
    began: float = field(default_factory=tick)
    handed_over: float = inf
    ended: float = inf
    outcome: str = "running"
    result: object = None
    notes: list = field(default_factory=list)
    texts: set = field(default_factory=set)
    ledger: list = field(default_factory=list)

    def __str__(self):
        options = {name: value for name, value in self.options.items() if value and name != "url"}
        times = f"[{self.began}-{self.ended}]"
        return f"{self.number} {times} {self.name} {self.sessions} {options} {self.notes} {self.outcome} {self.result}"

    @property
    def is_done(self):
        return self.outcome == "done"


class History:
    def __init__(self):
        self.operations, self.damaged_texts, self.hidden_ids = {}, set(), set()

    def __str__(self):
        return "\n".join(map(str, self.operations.values()))

    def named(self, *names):
        return [each for each in self.operations.values() if each.name in names]

    def writes(self):
        return self.named("emit", "turn", "approve")

    def must_hold(self, place, write, *, spend=False):
        """Return whether `place` must have what `write` acknowledged: its texts, or with `spend` its responses."""

        def first_loss(*places):
            threats = self._deletions(write, *places)
            return min((each.began for each in threats if not (spend and each.options["keep_usage"])), default=inf)

        on_host = first_loss(HOST, EVERYWHERE)
        if place == CENTRE:
            # An erasure of the text alone takes the usage out of the stream too, until the host has shipped it again.
            purged = max((each.ended for each in self._deletions(write, EVERYWHERE)), default=0)
            return first_loss(CENTRE, EVERYWHERE) == inf and self._collected(write, purged, on_host) < inf
        if place == BACKUP:
            # A backup erases a deleted log even if damage keeps it from copying the usage that is left.
            repairs = self.named("repair") if self._deletions(write, HOST, EVERYWHERE) else []
            sound_since = max([write.ended, *(each.ended for each in repairs if each.sessions == write.sessions)])
            return on_host == inf and bool(self._copies("backup", write, sound_since))
        return on_host == inf

    def must_lack(self, place, write, *, tag=False):
        """Return whether the texts of `write`, or with `tag` its person's tag, have been erased from `place`."""

        def erased_at(arrived, *places):
            done = [each for each in self._deletions(write, *places) if each.is_done and each.began > arrived]
            keeps_tag = [each for each in done if each.options["keep_usage"] and not each.options["drop_tags"]]
            return min((each.ended for each in done if not (tag and each in keeps_tag)), default=inf)

        on_host, everywhere = erased_at(write.handed_over, HOST, EVERYWHERE), erased_at(write.handed_over, EVERYWHERE)
        if place == CENTRE:
            return erased_at(self._collected(write), CENTRE) < inf or bool(self._copies("collect", write, everywhere))
        if place == BROKER:
            return bool(self._copies("purge", write, everywhere))
        return on_host < inf if place == HOST else bool(self._copies("backup", write, on_host))

    def _deletions(self, write, *places):
        """Return the deletions in these places that may have reached `write`."""

        def reaches_later_writes(deletion):
            """The centre drops the rest of a deleted log, and a host takes up an unfinished erasure when it ships."""
            place = deletion.options["place"]
            return place == CENTRE or (place == EVERYWHERE and (not deletion.is_done or covers_its_log(deletion)))

        def covers_its_log(erasure):
            """An erasure covers a log whose first event is older than it, though stored after it, at the next ship."""
            same_session = (each for each in self.writes() if each.sessions == write.sessions)
            has_raced = any(each.began < erasure.ended < each.ended for each in same_session)
            return has_raced and write.began < min(
                (e.ended for e in self._copies("ship", write, erasure.ended)), default=inf
            )

        return [
            each
            for each in self.named("delete")
            if each.options["place"] in places
            and write.sessions[0] in (each.result if each.is_done else each.sessions)
            and (each.ended > write.began or reaches_later_writes(each))
            and (write.options.get("is_old") or not each.options.get("older_than"))
        ]

    def _copies(self, name, write, after):
        """Return the operations of this name that began after a time and had no trouble with the session."""
        done = [each for each in self.named(name) if each.is_done and each.began > after]
        return [each for each in done if write.sessions[0] not in each.result]

    def _collected(self, write, shipped_after=0, shipped_by=inf):
        """Return when `write` is known to have reached the centre."""
        ships = [
            each.ended
            for each in self._copies("ship", write, max(write.ended, shipped_after))
            if each.ended < shipped_by
        ]
        return min((each.ended for each in self._copies("collect", write, min(ships, default=inf))), default=inf)
