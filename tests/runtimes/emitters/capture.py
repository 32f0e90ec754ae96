"""This script saves what a real emitter sends for one small agent: a prompt, a tool call and an answer.

    python capture.py NAME

It writes NAME.json beside itself. Install the packages that `EMITTERS` lists for NAME first, and run it with a clean
environment and no network but loopback. For the AI SDK, set $NPM_PROJECT to a folder in which npm has installed them.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from opentelemetry import _logs, trace
from opentelemetry.sdk._logs import LoggerProvider, LogRecordProcessor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "support"))
from ledger_api import LedgerApi, Reply  # noqa: E402

RULES, PROMPT, SESSION = "Be brief.", "Refund order 7.", "chat"
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
steps, packages = [], {}


class Spans(SpanProcessor):
    def on_start(self, span, parent_context=None):
        parent, scope = span.parent and f"{span.parent.span_id:x}", span.instrumentation_scope.name
        self.note("start", span, span.start_time, parent=parent, scope=scope)

    def on_end(self, span):
        events = [{"name": each.name, "attributes": dict(each.attributes)} for each in span.events]
        self.note("end", span, span.end_time, events=events, status=span.status.status_code.name)

    def note(self, step, span, time, **more):
        known = {"step": step, "span": f"{span.context.span_id:x}", "name": span.name, "time": time}
        steps.append(known | more | {"attributes": dict(span.attributes)})


class Logs(LogRecordProcessor):
    def on_emit(self, log_record):
        said = log_record.log_record
        known = {"step": "log", "span": f"{said.span_id:x}", "name": said.event_name}
        steps.append(known | {"body": said.body, "attributes": dict(said.attributes or {})})

    def shutdown(self, timeout_millis=0):
        pass

    def force_flush(self, timeout_millis=0):
        return True


def refund(order: int) -> str:
    """Refund an order."""
    return "refunded"


def own_loop(create, id_name="gen_ai.conversation.id"):
    """Run the agent as an application without a framework does, inside a span of its own."""
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": PROMPT}]
    tools = [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}]
    with trace.get_tracer("app").start_as_current_span("handle", attributes={id_name: SESSION}):
        while calls := (reply := create(model="gpt-4o", messages=messages, tools=tools).choices[0].message).tool_calls:
            messages.append(reply.model_dump(exclude_none=True))
            messages += [{"role": "tool", "tool_call_id": call.id, "content": refund(7)} for call in calls]


def openai_loop(**options):
    from openai import OpenAI

    own_loop(OpenAI().chat.completions.create, **options)


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.capabilities import Instrumentation

    agent = Agent(
        "openai-chat:gpt-4o", name="clerk", instructions=RULES, tools=[refund], capabilities=[Instrumentation()]
    )
    agent.run_sync(PROMPT, conversation_id=SESSION)


def adk(url):
    from google.adk.agents import Agent
    from google.adk.models import Gemini
    from google.adk.runners import InMemoryRunner

    agent = Agent(name="clerk", model=Gemini(model="gemini-2.5-flash", base_url=url), instruction=RULES, tools=[refund])
    asyncio.run(InMemoryRunner(agent).run_debug(PROMPT, session_id=SESSION, quiet=True))


def strands(url):
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    options = {"system_prompt": RULES, "trace_attributes": {"session.id": SESSION}, "callback_handler": None}
    Agent(OpenAIModel(model_id="gpt-4o"), name="clerk", tools=[tool(refund)], **options)(PROMPT)


def openinference(url):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    openai_loop(id_name="session.id")


def openllmetry(url):
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    openai_loop()


def openai_v2(url):
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    openai_loop()


def litellm(url):
    import time

    import litellm

    litellm.callbacks = ["otel"]
    own_loop(litellm.completion)
    time.sleep(3)  # it makes its spans on another thread, after each response


def litellm_around_openinference(url):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    litellm(url)


def strands_around_openinference(url):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    strands(url)


def ai_sdk(url):
    project = Path(os.environ["NPM_PROJECT"])
    script = shutil.copy(HERE / "capture.mjs", project)
    steps.extend(json.loads(subprocess.run(["node", script], check=True, stdout=subprocess.PIPE).stdout))
    for name in ("ai", "@ai-sdk/otel", "@ai-sdk/openai"):
        packages[name] = json.loads((project / "node_modules" / name / "package.json").read_text())["version"]


CONTENT, LATEST = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "OTEL_SEMCONV_STABILITY_OPT_IN"
OPENINFERENCE = "openinference-instrumentation-openai"
# The OpenAI instrumentation 2.4b0 cannot be imported with opentelemetry-util-genai 1.3b0, and can with 0.4b0.
# Each name has its agent, its packages and its environment.
EMITTERS = {
    "pydantic-ai": (pydantic_ai, ["pydantic-ai-slim", "openai"], {"PYDANTIC_AI_NO_VERSION_CHECK": "1"}),
    "adk": (adk, ["google-adk"], {}),
    "adk-logs": (adk, ["google-adk"], {CONTENT: "true"}),
    "strands": (strands, ["strands-agents", "openai"], {}),
    "strands-latest": (strands, ["strands-agents", "openai"], {LATEST: "gen_ai_latest_experimental"}),
    "strands-and-openinference": (strands_around_openinference, ["strands-agents", OPENINFERENCE], {}),
    "openinference": (openinference, [OPENINFERENCE, "openai"], {}),
    "openllmetry": (openllmetry, ["opentelemetry-instrumentation-openai", "openai"], {}),
    "openai-v2": (
        openai_v2,
        ["opentelemetry-instrumentation-openai-v2", "opentelemetry-util-genai", "openai"],
        {CONTENT: "true"},
    ),
    "litellm": (litellm, ["litellm"], {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}),
    "litellm-own-spans": (
        litellm,
        ["litellm"],
        {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "USE_OTEL_LITELLM_REQUEST_SPAN": "true"},
    ),
    "litellm-and-openinference": (
        litellm_around_openinference,
        ["litellm", OPENINFERENCE],
        {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "USE_OTEL_LITELLM_REQUEST_SPAN": "true"},
    ),
    "ai-sdk": (ai_sdk, [], {"INTEGRATION": "OpenTelemetry"}),
    "ai-sdk-legacy": (ai_sdk, [], {"INTEGRATION": "LegacyOpenTelemetry"}),
}

if __name__ == "__main__":
    agent, needed, environment = EMITTERS[sys.argv[1]]
    api, spans, logs = LedgerApi(), TracerProvider(), LoggerProvider()
    api.script = [Reply(calls=({"order": 7},))]
    os.environ |= environment | {"OPENAI_BASE_URL": f"{api.url}/v1", "OPENAI_API_KEY": "none", "GOOGLE_API_KEY": "none"}
    spans.add_span_processor(Spans())
    logs.add_log_record_processor(Logs())
    trace.set_tracer_provider(spans)
    _logs.set_logger_provider(logs)
    agent(api.url)
    head = {"packages": packages | {name: version(name) for name in needed}, "ledger": api.totals()}
    lines = ",\n".join(json.dumps(step, default=dict) for step in steps)
    (HERE / f"{sys.argv[1]}.json").write_text(f'{json.dumps(head)[:-1]}, "steps": [\n{lines}\n]}}\n')
