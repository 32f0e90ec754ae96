"""These classes spell one answer as each provider's API does, whole or streamed."""

import json
from typing import NamedTuple


class Answer(NamedTuple):
    id: str
    model: str
    text: list
    calls: list  # each has an id, a name and arguments
    uncached: int
    cached: int
    output: int


def event(data, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


class OpenAIChat:
    def serves(self, path):
        return path.endswith("/chat/completions")

    def calls_and_results(self, body):
        for message in body["messages"]:
            if message["role"] in ("user", "tool"):
                yield ("result", message["tool_call_id"]) if message["role"] == "tool" else ("prompt", None)
            yield from (("call", call["id"]) for call in message.get("tool_calls") or ())

    def whole(self, answer, has_usage):
        message = {"role": "assistant", "content": "".join(answer.text) or None}
        message |= {"tool_calls": self._calls(answer)} if answer.calls else {}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if answer.calls else "stop"}
        return self._envelope(answer, "chat.completion", [choice]) | (self._usage(answer) if has_usage else {})

    def stream(self, answer, body, has_usage):
        def chunk(delta, reason=None):
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            return event(self._envelope(answer, "chat.completion.chunk", [choice]))

        yield chunk({"role": "assistant", "content": ""})
        yield from (chunk({"content": text}) for text in answer.text)
        yield from (chunk({"tool_calls": [{"index": n} | call]}) for n, call in enumerate(self._calls(answer)))
        yield chunk({}, "tool_calls" if answer.calls else "stop")
        if has_usage and (body.get("stream_options") or {}).get("include_usage"):
            yield event(self._envelope(answer, "chat.completion.chunk", []) | self._usage(answer))
        yield "data: [DONE]\n\n"

    def _envelope(self, answer, kind, choices):
        return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": 1, "model": answer.model, "choices": choices}

    def _calls(self, answer):
        return [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for call_id, name, arguments in answer.calls
        ]

    def _usage(self, answer):
        prompt = answer.uncached + answer.cached
        counts = {"prompt_tokens": prompt, "completion_tokens": answer.output, "total_tokens": prompt + answer.output}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": answer.cached}}}


class OpenAIResponses:
    def serves(self, path):
        return path.endswith("/responses")

    def calls_and_results(self, body):
        kinds = {"function_call": "call", "function_call_output": "result"}
        for item in body["input"] if isinstance(body["input"], list) else ():
            if item.get("type") in kinds or item.get("role") == "user":
                yield kinds.get(item.get("type"), "prompt"), item.get("call_id")

    def whole(self, answer, has_usage):
        part = {"type": "output_text", "text": "".join(answer.text), "annotations": []}
        message = {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [part]}
        calls = [
            {"type": "function_call", "id": f"fc_{id_}", "call_id": id_, "name": name, "arguments": json.dumps(given)}
            for id_, name, given in answer.calls
        ]
        prompt = answer.uncached + answer.cached
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": answer.cached, "cache_write_tokens": 0},
            "output_tokens": answer.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + answer.output,
        }
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": 1,
            "model": answer.model,
            "status": "completed",
            "output": [item | {"status": "completed"} for item in calls or [message]],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": usage if has_usage else None,
        }

    def stream(self, answer, body, has_usage):
        for number, (name, fields) in enumerate(self._events(answer, self.whole(answer, has_usage))):
            yield event({"type": f"response.{name}", "sequence_number": number} | fields, f"response.{name}")

    def _events(self, answer, response):
        yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
        for index, item in enumerate(response["output"]):
            place, is_message = {"output_index": index, "item_id": item["id"]}, item["type"] == "message"
            empty = {"content": []} if is_message else {"arguments": ""}
            yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
            if is_message:
                place, part = place | {"content_index": 0}, item["content"][0]
                yield "content_part.added", place | {"part": part | {"text": ""}}
                yield from (("output_text.delta", place | {"delta": text, "logprobs": []}) for text in answer.text)
                yield "output_text.done", place | {"text": part["text"], "logprobs": []}
                yield "content_part.done", place | {"part": part}
            else:
                yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
                yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
            yield "output_item.done", {"output_index": index, "item": item}
        yield "completed", {"response": response}


class Anthropic:
    def serves(self, path):
        return path.endswith("/v1/messages")

    def calls_and_results(self, body):
        for message in body["messages"]:
            for block in message["content"] if isinstance(message["content"], list) else ():
                if block["type"] in ("tool_use", "tool_result"):
                    yield ("call", block["id"]) if block["type"] == "tool_use" else ("result", block["tool_use_id"])
            if message["role"] == "user" and "tool_result" not in json.dumps(message["content"]):
                yield "prompt", None

    def whole(self, answer, has_usage):
        calls = [{"type": "tool_use", "id": id_, "name": name, "input": given} for id_, name, given in answer.calls]
        usage = {
            "input_tokens": answer.uncached,
            "cache_read_input_tokens": answer.cached,
            "output_tokens": answer.output,
        }
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": calls or [{"type": "text", "text": "".join(answer.text)}],
            "stop_reason": "tool_use" if calls else "end_turn",
            "stop_sequence": None,
            "usage": usage | {"cache_creation_input_tokens": 0},
        }

    def stream(self, answer, body, has_usage):
        return (event(each, each["type"]) for each in self._events(answer, self.whole(answer, has_usage)))

    def _events(self, answer, message):
        opening = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
        yield {"type": "message_start", "message": message | opening}
        for index, block in enumerate(message["content"]):
            if block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": text} for text in answer.text]
            else:
                empty, deltas = (
                    {"input": {}},
                    [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}],
                )
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        yield {"type": "message_stop"}


class Gemini:
    def serves(self, path):
        return path.endswith((":generateContent", ":streamGenerateContent"))

    def calls_and_results(self, body):
        kinds = {"functionCall": "call", "functionResponse": "result"}
        for content in body["contents"]:
            steps = [(kinds[key], part[key]["name"]) for part in content["parts"] for key in kinds if key in part]
            yield from steps or [("prompt", None)] * (content.get("role") == "user")

    def whole(self, answer, has_usage):
        return self._response(answer, self._calls(answer) or [{"text": "".join(answer.text)}], answer.output, has_usage)

    def stream(self, answer, body, has_usage):
        *early, last = [[{"text": text}] for text in answer.text] or [self._calls(answer)]
        yield from (event(self._response(answer, parts, 0, has_usage)) for parts in early)
        yield event(self._response(answer, last, answer.output, has_usage))

    def _calls(self, answer):
        return [{"functionCall": {"name": name, "args": arguments}} for _, name, arguments in answer.calls]

    def _response(self, answer, parts, output, has_usage):
        prompt = answer.uncached + answer.cached
        usage = {
            "promptTokenCount": prompt,
            "cachedContentTokenCount": answer.cached,
            "totalTokenCount": prompt + output,
        }
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
        return {
            "candidates": [candidate | ({"finishReason": "STOP"} if output else {})],
            "modelVersion": answer.model,
            "responseId": answer.id,
        } | ({"usageMetadata": usage | ({"candidatesTokenCount": output} if output else {})} if has_usage else {})


FORMATS = OpenAIChat(), OpenAIResponses(), Anthropic(), Gemini()
