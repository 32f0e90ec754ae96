"""This module keeps the ledger's unanswered requests, and knows which of them are lost."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

from eventsink.budgets.charges import Charge


class Unanswered:
    """These are the unanswered requests of all sessions, each with what it counts as if it is lost.

    A request is awaited until it is found to be lost, and then needs no more probing.
    """

    def __init__(self) -> None:
        self._awaited: dict[str, dict[str, Charge]] = {}  # by session key, and then by uuid
        self._lost: dict[str, dict[str, Charge]] = {}
        self._keys_by_tag: dict[tuple[str, str], set[str]] = {}  # of the awaited

    def replace(self, key: str, requests: Mapping[str, Charge], answered: Collection[str] = ()) -> list[Charge]:
        """Set a session's requests, and return the difference to the spend. None of the `answered` stays lost."""
        was_lost = self._lost.pop(key, {})
        lost = {uuid: charge for uuid, charge in requests.items() if uuid in was_lost and uuid not in answered}
        if lost:
            self._lost[key] = lost
        self._await(key, {uuid: charge for uuid, charge in requests.items() if uuid not in lost})
        return [*(charge.negated() for charge in was_lost.values()), *lost.values()]

    def keys_awaiting(self, tags: Mapping[str, str]) -> set[str]:
        """Return the keys of all the sessions that await a request with these tags, and of few others."""
        return set(min((self._keys_by_tag.get(tag, ()) for tag in tags.items()), key=len, default=self._awaited))

    def awaited(self, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield the key and the uuid of each request that these sessions await."""
        return ((key, uuid) for key in keys for uuid in self._awaited.get(key, ()))

    def lost(self) -> Iterator[tuple[str, Iterable[Charge]]]:
        return ((key, each.values()) for key, each in self._lost.items())

    def lose(self, key: str, uuid: str) -> list[Charge]:
        """Take a request for lost if it is still awaited, and return what that adds to the spend."""
        awaited = dict(self._awaited.get(key, {}))
        if (charge := awaited.pop(uuid, None)) is None:
            return []
        self._await(key, awaited)
        self._lost.setdefault(key, {})[uuid] = charge
        return [charge]

    def _await(self, key: str, requests: dict[str, Charge]) -> None:
        for tag in _tags_of(self._awaited.pop(key, {})):
            self._keys_by_tag[tag].remove(key)
            if not self._keys_by_tag[tag]:
                del self._keys_by_tag[tag]
        for tag in _tags_of(requests):
            self._keys_by_tag.setdefault(tag, set()).add(key)
        if requests:
            self._awaited[key] = requests


def _tags_of(requests: Mapping[str, Charge]) -> set[tuple[str, str]]:
    return {tag for charge in requests.values() for tag in charge.tags.items()}
