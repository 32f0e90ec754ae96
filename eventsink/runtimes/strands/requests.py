"""This module records each request of an agent's models, and answers it from the recording during a rerun."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from strands.middleware import InvokeModelContext, ModelStopReason
from strands.models import Model

from eventsink.errors import EventSinkError
from eventsink.events import new_uuid
from eventsink.events.values import Json
from eventsink.extras import require_names
from eventsink.recording.litellm_streams import has_estimated_usage
from eventsink.recording.overriding import overriding
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.runtimes.strands.lane import AgentLane
from eventsink.runtimes.strands.messages import split, to_event, to_item
from eventsink.runtimes.strands.usage import ResponseMeter

Stream = AsyncGenerator[Any, None]


async def record_request(lane: AgentLane, context: InvokeModelContext, send: Callable[..., Stream]) -> Stream:
    """Record a request of the agent's loop. This is a middleware of the model's stage."""
    call, tools = StreamedRequest(lane, lane.run, context.model), _definitions(context.tool_specs)

    def start(step: Step) -> None:
        items, sent = lane.save(step), lane.sent_list.split(context.messages)
        if lane.id is None:
            step.set_tools(tools)
        parts = None if sent == items else step.internals.conversation.sent(sent)
        call.start(step, parts, tools, context.system_prompt)

    await lane.step(start)
    async for event in send(context.replace(model=overriding(context.model, stream=call.stream))):
        if isinstance(event, ModelStopReason):
            message: Any = event.message
            message |= call.served  # Strands adds the next two later, which would look like an edit
            message |= {"tracking_id": new_uuid(), "metadata": {"usage": event.usage, "metrics": event.metrics}}
            await lane.step(partial(call.finish, reply=message, stop_reason=event.stop_reason))
        yield event


def auxiliary_model(find_lane: Callable[[], AgentLane], model: Model, *, in_background: bool = False) -> Model:
    """Return `model` such that each request, as for a summary, is recorded in a lane of its own."""

    async def stream(messages: Any, tool_specs: Any = None, system_prompt: Any = None, **options: Any) -> Stream:
        lane = find_lane()
        call = StreamedRequest(lane, run := lane.run.subagent(new_uuid(), "auxiliary"), model)
        sent = [*map(to_event, split(messages))]
        if lane.is_running and not in_background:
            await lane.step(lane.save)  # the summary is about to replace these messages
        await run.step_async(lambda step: call.start(step, sent, _definitions(tool_specs), system_prompt))
        async with aclosing(call.stream(messages, tool_specs, system_prompt, **options)) as chunks:
            async for chunk in chunks:
                yield chunk
        reply = {"role": "assistant", "content": [{"text": "".join(call.request.internals.texts)}]}
        await run.step_async(lambda step: call.finish(step, reply, None))

    async def structured_output(*arguments: Any, **options: Any) -> Stream:
        await mark_unseen(find_lane(), "structured_output()")
        async for event in model.structured_output(*arguments, **options):
            yield event

    async def summarize(*arguments: Any, **options: Any) -> Any:
        if is_unseen := model.model_info.capabilities.server_side_summary:  # it does not go through `stream`
            await mark_unseen(find_lane(), "a summary by the provider")
        summary = await overriding(model, stream=stream).summarize(*arguments, **options)
        if is_unseen and summary.usage:  # one mark is enough
            find_lane().totals.add_recorded(ResponseMeter(model).model_id, summary.usage)
        return summary

    return overriding(model, stream=stream, structured_output=structured_output, summarize=summarize)


def with_recorded_summaries(find_lane: Callable[[], AgentLane], model: Model) -> Model:
    """Return an agent's `model` such that the summaries which a context manager asks of it are auxiliary requests."""
    return overriding(model, summarize=auxiliary_model(find_lane, model).summarize)


async def mark_unseen(lane: AgentLane, request: str) -> None:
    """Mark the cost as a lower bound before a request that cannot be recorded. A rerun stops, as it has no reply."""
    if lane.rerun:
        lane.rerun.stop(f"{request} would ask the real model.")
    await lane.run.step_async(lambda step: step.mark_unrecorded(request))


class StreamedRequest:
    """A streamed request is one call of a model's `stream`. `served` is the reply that a rerun gave it."""

    def __init__(self, lane: AgentLane, run: RunRecorder, model: Model) -> None:
        self._rerun, self._run, self._model, self._meter = lane.rerun, run, model, ResponseMeter(model)
        self._totals = lane.totals
        self.served: Json = {}
        self._was_sent = False

    def start(self, step: Step, sent: Any, tools: list[Json], instructions: Any) -> None:
        if isinstance(instructions, list) and [*map(list, instructions)] == [["text"]]:
            instructions = instructions[0]["text"]
        meter, fields = self._meter, {"provider": self._meter.provider, "instructions": instructions}
        self.request = step.start_request(meter.model, settings=meter.settings, tools=tools, sent=sent, **fields)

    def finish(self, step: Step, reply: Json, stop_reason: str | None) -> None:
        if stop_reason == "cancelled":
            step.fail_request(self.request, "cancelled", status="interrupted" if self._was_sent else "refused")
        else:
            message = step.add_message(split([reply])[0], model=self._meter.model, stop_reason=stop_reason)
            step.finish_request(self.request, self._meter.usage(), [message.uuid])

    async def stream(self, *arguments: Any, **options: Any) -> Stream:
        self._was_sent = True
        try:
            async with aclosing(self._served() or self._sent(*arguments, **options)) as chunks:
                async for chunk in chunks:
                    self._meter.see(chunk)
                    if counts := chunk.get("metadata", {}).get("usage"):
                        self._totals.add_recorded(self._meter.model_id, counts)
                    usage = self._meter.usage() if "metadata" in chunk or "messageStart" in chunk else None
                    text = chunk.get("contentBlockDelta", {}).get("delta", {}).get("text", "")
                    self.request.progress(text, usage[0] if usage else None)
                    yield chunk
        except Exception as error:
            with suppress(EventSinkError):  # the model's own error matters more
                await self._run.step_async(partial(Step.fail_request, request=self.request, error=error))
            raise

    async def _sent(self, *arguments: Any, **options: Any) -> Stream:
        def tapped(convert: Callable[..., Any]) -> Callable[..., Any]:
            def tap(event: Any, **options: Any) -> Any:
                self._meter.see_raw(event)
                return convert(event, **options)

            return tap

        names = [name for name in ("format_chunk", "_format_chunk") if hasattr(self._model, name)]
        model = overriding(self._model, **{name: tapped(getattr(self._model, name)) for name in names})
        if any(cls.__name__ == "LiteLLMModel" for cls in type(model).__mro__):
            model = _without_litellm_estimates(model, self._meter)
        async for chunk in model.stream(*arguments, **options):
            yield chunk

    def _served(self) -> Stream | None:
        if not (self._rerun and (response := self._rerun.response(self.request, self._meter.hosted_tools))):
            return None
        if error := response.error:
            raise error
        self.served = {"content": split([to_item(reply := response.replies[-1])])[0]["content"]}

        async def chunks() -> Stream:
            yield {"messageStart": {"role": "assistant"}}
            if reply.text:
                yield {"contentBlockDelta": {"delta": {"text": reply.text}}}
                yield {"contentBlockStop": {}}
            yield {"messageStop": {"stopReason": reply.stop_reason or "end_turn"}}
            for usage in response.usage[:1]:  # a context manager acts on these counts
                sent, written = usage.prompt_tokens, usage.output_tokens
                counts = {"inputTokens": sent, "outputTokens": written, "totalTokens": sent + written}
                yield {"metadata": {"usage": counts, "metrics": {"latencyMs": 0}}}

        return chunks()


def _without_litellm_estimates(model: Any, meter: ResponseMeter) -> Any:
    """Return a `LiteLLMModel` that tells the meter of an estimate. Only a local variable of Strands' shows one."""
    require_names("strands-agents", "strands.models.litellm:LiteLLMModel._handle_streaming_response(response)")

    async def handle(request: Json) -> Stream:
        async for chunk in (chunks := model._handle_streaming_response(request)):  # noqa: SLF001
            if "metadata" in chunk:
                meter.is_estimated = has_estimated_usage(chunks.ag_frame.f_locals.get("response"))
            yield chunk

    return overriding(model, _handle_streaming_response=handle)


def _definitions(specs: Any) -> list[Json]:
    return [
        {"name": each["name"], "description": each["description"], "parameters": each["inputSchema"].get("json")}
        for each in specs or ()
    ]
