"""A hand-written loop over OpenAI chat messages, recorded and then rebuilt. The model is a stand-in."""

import json
from tempfile import TemporaryDirectory

from eventsink import EventStore, SessionPersistenceSink, ToolResult
from eventsink.runtimes.loop import EventSinkRecorder


def ask_model(messages):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    reply = {"content": "Take a coat."} if messages[-1]["role"] == "tool" else {"content": None, "tool_calls": [call]}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    return {"model": "gpt-4o", "choices": [{"message": {"role": "assistant", **reply}}], "usage": usage}


def weather(city):
    return {"city": city, "sky": "rain"}


with TemporaryDirectory() as root, SessionPersistenceSink(EventStore(root)) as sink:
    recorder = EventSinkRecorder("chat-1", sink, side_effects={"weather": "read_only"})
    messages = [*recorder.messages(), {"role": "user", "content": "Do I need a coat?"}]
    while messages[-1]["role"] != "assistant":
        response = ask_model(messages)
        messages.append(response["choices"][0]["message"])
        recorder.record(messages, response)
        for call in messages[-1].get("tool_calls") or ():
            with recorder.tool(call, catch=Exception) as run:
                run.result = weather(**json.loads(call["function"]["arguments"]))
            messages.append(run.reply)

    (result,) = recorder.reader.events(types=ToolResult)
    print(result.tool_name, result.audit.exit_status, result.audit.side_effect)
    print(recorder.reader.meta.cost.cost_usd)
    print(EventSinkRecorder("chat-1", sink).messages() == messages)

# Prints:
# weather ok read_only
# 0.007
# True
