"""This module records one request to a model, after ADK's callbacks have had their say on it."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from eventsink.events import Usage, new_uuid
from eventsink.events.usage_reading import BROKE_OFF
from eventsink.recording.litellm_streams import has_estimated_usage
from eventsink.recording.requests import RunningRequest
from eventsink.recording.step import Step
from eventsink.runtimes.google_adk.history import pieces_of
from eventsink.runtimes.google_adk.run import AdkRun
from eventsink.runtimes.google_adk.usage import LiteLlmClientTap, model_settings, provider_of, usage_of
from eventsink.runtimes.loop.parameters import request_fields


def with_recorded_requests(model: BaseLlm, run: AdkRun, agent: str | None, branch: str | None = None) -> Any:
    return copy_with(model, generate_content_async=partial(_recorded_responses, model, run, agent, branch))


def copy_with(original: Any, **members: Any) -> Any:
    """Return a copy of one of ADK's pydantic objects, with `members` in place of its own fields or methods."""
    vars(copy := original.model_copy()).update(members)
    return copy


async def _recorded_responses(
    model: BaseLlm, run: AdkRun, agent: str | None, branch: str | None, llm_request: LlmRequest, stream: bool = False
) -> AsyncGenerator[LlmResponse, None]:
    """Yield a stream's pieces as they come, and whole responses only once they are stored, since tools then run."""
    name = llm_request.model or model.model
    fields = request_fields({"config": llm_request.config.model_copy(update={"http_options": None})})
    fields |= {"provider": provider_of(model, name), "agent": agent, "native": branch and {"agent": agent}}
    whole: list[LlmResponse] = []
    usage: list[Usage] = []
    if tap := LiteLlmClientTap(vars(model)["llm_client"]) if "llm_client" in vars(model) else None:
        model = copy_with(model, llm_client=tap)

    def start(step: Step) -> RunningRequest:
        sent = run.sent.describe(llm_request.contents, step.internals.conversation)
        return step.start_request(name, sent=sent, **fields)

    def fail(error: BaseException, step: Step) -> None:
        step.fail_request(request, error)
        if not isinstance(error, Exception) and not branch:  # ADK tells no plugin of a cancelled run
            run.finish(step, error)

    def finish(step: Step) -> None:
        replies = run.early[agent, branch] = []
        for response in whole:
            for call in response.get_function_calls():
                call.id = call.id or f"adk-{new_uuid()}"  # with this prefix, ADK keeps the id from the model
            own = {"agent": agent, "model": response.model_version or name}
            own["stop_reason"] = response.finish_reason and response.finish_reason.value
            replies += [step.add_message(item, **own) for item, is_item in pieces_of(response.content) if is_item]
        is_cut = stream and not any(each.finish_reason for each in whole)
        counted = [each.replace(lower_bound=True, note=BROKE_OFF) for each in usage] if is_cut else usage
        is_reported = counted and not (tap and has_estimated_usage(tap.response))
        step.finish_request(request, counted if is_reported else None, [each.uuid for each in replies])

    request, run.has_ended = await run.recorder.step_async(start), False
    try:
        served = run.serving and run.serving.responses(request, fields["tools"], model_settings(model), bool(branch))
        async with aclosing(served or model.generate_content_async(llm_request, stream=stream)) as responses:
            async for response in responses:
                usage = usage_of(response, model, llm_request) or usage
                parts = response.content.parts or () if response.content and response.partial else ()
                request.progress(
                    "".join(each.text or "" for each in parts if not each.thought), next(iter(usage), None)
                )
                if response.partial:
                    yield response
                else:
                    whole.append(response)
    except BaseException as error:
        await run.recorder.step_async(partial(fail, error))
        raise
    await run.recorder.step_async(finish)
    for response in whole:
        yield response
