"""This module reads what a response used, and sees to it that each response is counted once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eventsink.events import Usage, hash_arguments
from eventsink.events.usage_reading import read_usage
from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.recording.litellm_streams import has_zeros_for_usage
from eventsink.recording.step import Step
from eventsink.runtimes.loop.apis import ModelApi
from eventsink.runtimes.loop.sdk_values import as_sent, field_at

_REMEMBERED = 256


class LoopResponse:
    """A loop response is what the caller gave as a response: a whole one, only its usage, or a `Usage`."""

    def __init__(self, given: Any, api: ModelApi, provider: str | None) -> None:
        self.given, self._api, self._provider = given, api, provider
        self.body = None if isinstance(given, Usage) else as_sent(given)
        if has_zeros_for_usage(given):
            self.body = as_sent(given) | {"usage": None}

    @property
    def reply_fields(self) -> Json:
        """These are the fields that the response gives the messages of its reply."""
        if not isinstance(body := self.body, dict):
            return {}
        return {"model": field_at(body, self._api.model_name), "stop_reason": self._api.stop_reason(body)}

    @property
    def is_final(self) -> bool:
        """This is false for a snapshot of a stream, which does not say why the model stopped."""
        return self.body is None or bool(self.reply_fields.get("stop_reason"))

    def usages(self, **fields: Any) -> list[Usage]:
        """Return what was billed, with `fields` wherever a `Usage` that the caller made leaves them out."""
        if isinstance(own := self.given, Usage):
            return [own.replace(**{name: value for name, value in fields.items() if getattr(own, name) is None})]
        fields |= {"provider": self._provider} if self._provider else {}
        if isinstance(self.body, dict) and (caveat := self._api.caveat(self.body)):
            fields |= {"lower_bound": True, "note": caveat}
        return read_usage(self._api.name, self.body, **fields)


class ResponseCounter:
    """A response counter gives usages the uuids by which any process can tell that they are in the log.

    A stream's response may come back to `record` in another form, so one that a request has counted is known by its
    counts together with its id or its reply.

    Attributes:
        running: The requests whose blocks are open. Each will count its own response.
    """

    def __init__(self) -> None:
        self.running: set[Any] = set()
        self._counted: BoundedDict[str, None] = BoundedDict(_REMEMBERED)  # these may still be in a backlog
        self._latest: Any = None

    def for_request(self, step: Step, response: LoopResponse, reply_uuid: str | None) -> list[Usage]:
        """Return the usages of a request that has just been answered. Call `note_stored` once they are stored."""
        first, *others = response.usages()
        uuid = next(iter(_request_uuids(first, reply_uuid)), None)
        if uuid and step.internals.engine and not isinstance(response.given, Usage) and not _is_stored(step, uuid):
            first = first.replace(uuid=uuid)
        return [first, *others]

    def note_stored(self, response: Any, usage: Usage, reply_uuid: str | None) -> None:
        self._latest = response
        self._counted.update(dict.fromkeys(_request_uuids(usage, reply_uuid)))

    def for_record(self, step: Step, response: LoopResponse, reply_uuid: str | None) -> Sequence[Usage]:
        """Return the usages of a response that was passed to `record`, or none if it has been counted."""
        link = {"message_uuid": reply_uuid, **step.internals.lane}
        usages = response.usages(**link)
        if not isinstance(response.given, Usage):
            # Gateways reuse response ids, so the id is not enough.
            identity = hash_arguments([response.body, link])[:32]
            usages = [usage.replace(uuid=f"usage:{identity}:{n}") for n, usage in enumerate(usages)]
        if any(response.given is each for each in (self._latest, *(each.response for each in list(self.running)))):
            return ()
        uuids = [usages[0].uuid, *_request_uuids(usages[0], reply_uuid)]
        return () if any(uuid in self._counted or _is_stored(step, uuid) for uuid in uuids) else usages


def _request_uuids(usage: Usage, reply_uuid: str | None) -> list[str]:
    counts = usage.prompt_tokens, usage.output_tokens
    return [f"usage:{hash_arguments([name, counts])[:32]}" for name in (usage.request_id, reply_uuid) if name]


def _is_stored(step: Step, uuid: str) -> bool:
    return bool((engine := step.internals.engine) and engine.find(uuid))
