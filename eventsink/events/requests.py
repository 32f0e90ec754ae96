"""These events record a request to a model: what was sent, what had come back so far, and how it ended."""

from __future__ import annotations

from typing import Any, Literal

from eventsink.events.base import Event, Name, Tags

RequestStatus = Literal["ok", "refused", "error", "interrupted", "lost"]


class ModelRequest(Event):
    """A model request is stored before it is sent. A `Usage` or a `RequestFinished` that names it ends it.

    The writer moves `settings`, `instructions` and `tools` into `RequestPart` records, so that each is stored once in a
    session. `SessionReader.requests` puts them together again.

    Attributes:
        model: The model that is asked for.
        provider: The provider that is asked.
        settings: The other parameters of the request, such as its temperature.
        instructions: The system prompt, if it is not one of the messages.
        tools: The definitions of the tools that the model is offered.
        context: What the model is sent, if that is not the lane's context. Each entry is either the positions
            `[start, stop]` of a slice of that context, or the fields of a message that only this request has. Negative
            positions count from the context's end, which is then 0.
        tags: The tags of the response, as in `Usage`.
        settings_uuid: The uuid of the part that holds the settings. The writer assigns it.
        instructions_uuid: The uuid of the part that holds the instructions. The writer assigns it.
        tools_uuid: The uuid of the part that lists the uuids of the tools' parts. The writer assigns it.
    """

    type: Literal["model_request"] = "model_request"
    model: str | None = None
    provider: str | None = None
    settings: dict[str, Any] | None = None
    instructions: Any = None
    tools: list[Any] | None = None
    context: list[Any] | None = None
    tags: Tags | None = None
    settings_uuid: Name | None = None
    instructions_uuid: Name | None = None
    tools_uuid: Name | None = None


class RequestDetails(Event):
    """This event completes a `ModelRequest`, for a runtime that says what it sent only after sending it.

    Each field that it has replaces the request's, and is stored in the same way.

    Attributes:
        request_uuid: The uuid of the `ModelRequest`.
        has_context: Whether the request was sent the lane's context as it is at this record, not as it was at its own.
        model: The model that was asked for.
        provider: The provider that was asked.
        settings: The other parameters of the request.
        instructions: The system prompt.
        tools: The definitions of the tools that the model was offered.
        settings_uuid: The uuid of the part that holds the settings. The writer assigns it.
        instructions_uuid: The uuid of the part that holds the instructions. The writer assigns it.
        tools_uuid: The uuid of the part that lists the uuids of the tools' parts. The writer assigns it.
    """

    type: Literal["request_details"] = "request_details"
    request_uuid: Name
    has_context: bool | None = None
    model: str | None = None
    provider: str | None = None
    settings: dict[str, Any] | None = None
    instructions: Any = None
    tools: list[Any] | None = None
    settings_uuid: Name | None = None
    instructions_uuid: Name | None = None
    tools_uuid: Name | None = None


class RequestPart(Event):
    """A request part is something that many requests repeat. The writer makes it, with a uuid that is its digest.

    Attributes:
        kind: What it is: `settings`, `instructions`, `tool`, `tools` (a list of tools' uuids), `message`, or
            `context` (some entries of a long `ModelRequest.context`).
        value: The part itself.
    """

    type: Literal["request_part"] = "request_part"
    kind: str
    value: Any = None


class RequestProgress(Event):
    """This event keeps what a streamed response has given so far, in case the process is killed.

    Attributes:
        request_uuid: The uuid of the `ModelRequest`.
        text: The text that has come since the last such event.
        usage: The fields of a `Usage` with the counts that are known so far. The writer prices them.
        usage_uuid: The uuid that an import would give this response's usage. A lost request is counted under it, so
            that the import corrects the counts and does not add to them.
    """

    type: Literal["request_progress"] = "request_progress"
    request_uuid: Name
    text: str | None = None
    usage: dict[str, Any] | None = None
    usage_uuid: Name | None = None


class RequestFinished(Event):
    """This event says how a request ended. What it cost is in the `Usage` events that name the same request.

    Attributes:
        request_uuid: The uuid of the `ModelRequest`.
        status: `ok`; `refused` if the provider turned it down or it was never sent, which costs nothing; `error` if it
            broke off; `interrupted` if it was cancelled; or `lost` if its process ended first.
        message_uuids: The uuids of the messages that the response became.
        error: What went wrong, if anything did.
        text: The text that had come before it broke off. It is no part of the context.
    """

    type: Literal["request_finished"] = "request_finished"
    request_uuid: Name
    status: RequestStatus = "ok"
    message_uuids: list[Name] | None = None
    error: str | None = None
    text: str | None = None
