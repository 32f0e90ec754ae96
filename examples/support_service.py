"""A support agent as a web service. A replica keeps no state, so any of them may get the next message or approval.

    pip install '.[postgres,pydantic-ai]' anthropic httpx starlette uvicorn
    export EVENTSINK_ROOT=postgresql://… ANTHROPIC_API_KEY=… PAYMENTS_URL=…
    uvicorn support_service:app

    POST /acme/tickets/7/messages   {"text": "Please refund order 12."}
    POST /acme/tickets/7/approvals  {"approvals": {"<call id>": true}, "by": "Ann"}

Each answers with lines of JSON: pieces of `text`, and then `awaiting` (the calls to approve, if any) or `error`.
`eventsink cost --by tag:tenant` prints the bill.
"""

import asyncio
import json
import logging
import os
from contextlib import asynccontextmanager

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from eventsink import Budget, EventStore, SessionPersistenceSink, tagged
from eventsink.runtimes.pydantic_ai import EventSinkCapability

MONTHLY_USD = {"acme": "500", "globex": "50", "trial": "0.005"}

sink = SessionPersistenceSink(EventStore())  # while the database is away, its backlog carries a running turn through
recorder = EventSinkCapability(sink)
agent = Agent("anthropic:claude-sonnet-4-6", output_type=[str, DeferredToolRequests], capabilities=[recorder])


@agent.tool_plain(requires_approval=True)
async def refund(order: int) -> str:
    """Pay an order back."""
    async with httpx.AsyncClient(base_url=os.environ["PAYMENTS_URL"], timeout=60) as payments:
        (await payments.post("/refunds", json={"order": order})).raise_for_status()
    return f"Order {order} is refunded."


async def run_turn(session_id, send, **inputs):
    """Carry a conversation on from its log, and give `send` each line for the client, and then None."""
    try:
        history = await recorder.message_history(session_id)
        async with agent.run_stream_events(conversation_id=session_id, message_history=history, **inputs) as events:
            async for event in events:
                match event:
                    case PartStartEvent(part=TextPart(text)) | PartDeltaEvent(delta=TextPartDelta(text)) if text:
                        send({"text": text})
        output = event.result.output
        calls = output.approvals if isinstance(output, DeferredToolRequests) else []
        send({"awaiting": {call.tool_call_id: {call.tool_name: call.args_as_dict()} for call in calls}})
    except Exception as error:  # such as BudgetExceededError, or AlreadyResumedError for an approval that came second
        logging.getLogger(__name__).exception("The turn in %r failed", session_id)
        send({"error": type(error).__name__})
    send(None)


def stream_turn(request, **inputs):
    tenant, lines = request.path_params["tenant"], asyncio.Queue()
    if tenant not in MONTHLY_USD:  # your authentication goes here
        raise HTTPException(404)
    # The turn has its own task, so a client that hangs up cuts neither a refund nor a paid response short.
    with tagged(tenant=tenant):
        request.state.turns.create_task(run_turn(f"{tenant}/{request.path_params['id']}", lines.put_nowait, **inputs))

    async def body():
        while line := await lines.get():
            yield json.dumps(line) + "\n"

    return StreamingResponse(body(), media_type="application/x-ndjson")


class Prompt(BaseModel):
    text: str


class Decision(BaseModel):
    approvals: dict[str, bool]
    by: str


async def post_message(request):
    return stream_turn(request, user_prompt=Prompt.model_validate_json(await request.body()).text)


async def post_approvals(request):
    decision = Decision.model_validate_json(await request.body())
    results = DeferredToolResults(
        approvals=decision.approvals, answered_by=dict.fromkeys(decision.approvals, decision.by)
    )
    return stream_turn(request, deferred_tool_results=results)


@asynccontextmanager
async def lifespan(app):
    for tenant, limit in MONTHLY_USD.items():  # each counts what all replicas spend
        Budget(sink.store, sink.bus, limit, tags={"tenant": tenant}, period="month", enforce=True)
    with sink:
        async with asyncio.TaskGroup() as turns:  # a shutdown waits for these, and then for the backlog
            yield {"turns": turns}


app = Starlette(
    routes=[
        Route("/{tenant}/tickets/{id:int}/messages", post_message, methods=["POST"]),
        Route("/{tenant}/tickets/{id:int}/approvals", post_approvals, methods=["POST"]),
    ],
    exception_handlers={ValidationError: lambda request, error: PlainTextResponse(str(error), 422)},
    lifespan=lifespan,
)
