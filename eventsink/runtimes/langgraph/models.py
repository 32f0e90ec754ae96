"""This module records a model call: what is new in its prompt, its replies and its usage."""

from __future__ import annotations

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult

from eventsink.events import Custom, Usage
from eventsink.events.values import Json
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import model_of, role_of
from eventsink.runtimes.langgraph.runs import CallbackRun
from eventsink.runtimes.langgraph.usage import came_from_cache, usage_of


def record_prompt(batch: ThreadWrite, run: CallbackRun, prompt: list[BaseMessage]) -> None:
    """Record the messages that a model is sent.

    Outside a graph that keeps a conversation, the prompt becomes the context. Inside one, messages that are not in the
    state apply to this call only, and are stored as a custom `model_input` event.
    """
    lane_id = batch.lane(run.namespace)
    lane = batch.thread.lanes[lane_id]
    if not (run.task and lane.has_state):
        batch.set_context(batch.find_or_record(prompt, lane_id, whole=True), lane_id, final=True)
        return
    unknown = (message for message, version in batch.find(prompt, lane_id, whole=True) if version is None)
    extra = [{"role": role_of(message), "content": message.content} for message in unknown]
    if extra and extra != lane.extra_input:
        lane.extra_input = extra
        batch.events.append(Custom(name="model_input", data=extra, agent_id=lane_id, agent=run.agent))


def record_response(batch: ThreadWrite, run: CallbackRun, response: LLMResult) -> None:
    """Record a response's replies and its usage. Several choices each repeat the usage, which is counted once."""
    replies = _replies(response)
    billing = _billing(batch, run)
    for reply in () if run.is_summarizing else replies:  # a summary is recorded as the state holds it
        version = batch.record(reply, billing["agent_id"], model=model_of(reply) or billing["model"])
        billing.setdefault("message_uuid", version.entry.uuid)
    output = response.llm_output or {}
    billing["model"] = output.get("model_name") or billing["model"]
    if not replies or came_from_cache(replies[0]):
        return
    if not getattr(replies[0], "usage_metadata", None) and "prompt_tokens" in (output.get("token_usage") or {}):
        batch.events.append(Usage.from_openai_chat(output["token_usage"], **billing))
    else:
        batch.events.append(usage_of(replies[0], **billing))


def record_broken_response(batch: ThreadWrite, run: CallbackRun, response: LLMResult | None) -> None:
    """Record the tokens that a stream had reported before it broke off, as a lower bound."""
    if partial := [reply for reply in _replies(response) if getattr(reply, "usage_metadata", None)]:
        note = "the response broke off"
        batch.events.append(usage_of(partial[0], **_billing(batch, run), lower_bound=True, note=note))


def _billing(batch: ThreadWrite, run: CallbackRun) -> Json:
    requested = {"model": run.metadata.get("ls_model_name"), "provider": run.metadata.get("ls_provider")}
    return requested | {"agent_id": batch.lane(run.namespace), "agent": run.agent}


def _replies(response: LLMResult | None) -> list[BaseMessage]:
    generations = [each for choices in response.generations for each in choices] if response else []
    return [getattr(each, "message", None) or AIMessage(each.text) for each in generations]
