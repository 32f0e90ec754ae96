"""This is a scripted model for Strands."""

import json

from strands.models import OpenAIModel


class ScriptedStrandsModel(OpenAIModel):
    """Each of `replies` is a text, or the id, name and arguments of a call."""

    def __init__(self):
        super().__init__(model_id="gpt-4o")
        self.replies = []

    async def stream(self, *_, **__):
        yield {"messageStart": {"role": "assistant"}}
        if is_text := isinstance(reply := self.replies.pop(0), str):
            yield {"contentBlockDelta": {"delta": {"text": reply}}}
        else:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": reply[0], "name": reply[1]}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps(reply[2])}}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if is_text else "tool_use"}}
        yield {"metadata": {"usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}}}
