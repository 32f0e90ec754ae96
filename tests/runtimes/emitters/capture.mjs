// capture.py runs this agent on Vercel's AI SDK, and reads its spans from the standard output.
// npm install ai @ai-sdk/openai @ai-sdk/otel zod @opentelemetry/api @opentelemetry/sdk-trace-node
import { openai } from "@ai-sdk/openai";
import * as integrations from "@ai-sdk/otel";
import { trace } from "@opentelemetry/api";
import { NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, registerTelemetry, stepCountIs, tool } from "ai";
import { z } from "zod";

const steps = [];
const note = (step, span, [seconds, nanoseconds], more) =>
  steps.push({ step, span: span.spanContext().spanId, name: span.name, time: seconds * 1e9 + nanoseconds, ...more, attributes: { ...span.attributes } });
const processor = {
  onStart: (span) => note("start", span, span.startTime, { parent: span.parentSpanContext?.spanId ?? null, scope: span.instrumentationScope.name }),
  onEnd: (span) => note("end", span, span.endTime, { events: span.events.map(({ name, attributes }) => ({ name, attributes })), status: ["UNSET", "OK", "ERROR"][span.status.code] }),
};
new NodeTracerProvider({ spanProcessors: [processor] }).register();
registerTelemetry(new integrations[process.env.INTEGRATION]());

await trace.getTracer("app").startActiveSpan("handle", { attributes: { "session.id": "chat" } }, async (span) => {
  await generateText({
    model: openai.chat("gpt-4o"),
    system: "Be brief.",
    prompt: "Refund order 7.",
    tools: { refund: tool({ inputSchema: z.object({ order: z.number() }), execute: async () => "refunded" }) },
    stopWhen: stepCountIs(3),
    telemetry: { functionId: "clerk" },
  });
  span.end();
});
console.log(JSON.stringify(steps));
