"""This module keeps the ledger's unanswered requests, and knows which of them are lost."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from eventsink.budgets.charges import Charge


class Unanswered:
    """These are the unanswered requests of all sessions, each with what it counts as if it is lost.

    A request is awaited until it is found to be lost, and then needs no more probing.
    """

    def __init__(self) -> None:
        self._awaited: dict[str, dict[str, Charge]] = {}  # by session key, and then by uuid
        self._lost: dict[str, dict[str, Charge]] = {}

    def replace(self, key: str, requests: Mapping[str, Charge], answered: Collection[str] = ()) -> list[Charge]:
        """Set a session's requests, and return the difference to the spend. None of the `answered` stays lost."""
        was_lost = self._lost.pop(key, {})
        self._awaited.pop(key, None)
        for uuid, charge in requests.items():
            group = self._lost if uuid in was_lost and uuid not in answered else self._awaited
            group.setdefault(key, {})[uuid] = charge
        return [*(charge.negated() for charge in was_lost.values()), *self._lost.get(key, {}).values()]

    def awaited(self, is_wanted: Callable[[str, Charge], bool]) -> list[tuple[str, str]]:
        """Return the key and the uuid of each awaited request whose key and charge are wanted."""
        every = self._awaited.items()
        return [(key, uuid) for key, each in every for uuid, charge in each.items() if is_wanted(key, charge)]

    def lost(self) -> Iterator[tuple[str, Iterable[Charge]]]:
        return ((key, each.values()) for key, each in self._lost.items())

    def lose(self, key: str, uuid: str) -> list[Charge]:
        """Take a request for lost if it is still awaited, and return what that adds to the spend."""
        if (charge := self._awaited.get(key, {}).pop(uuid, None)) is None:
            return []
        if not self._awaited[key]:
            del self._awaited[key]
        self._lost.setdefault(key, {})[uuid] = charge
        return [charge]
