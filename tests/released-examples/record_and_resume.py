"""Record a run that stops in the middle of a tool call, then resume it."""

from eventsink import EventStore, Message, SessionWriter, ToolCall, ToolSpec, Usage

tools = [ToolSpec(name="read_file", description="Read a file", parameters={"type": "object"}, side_effect="read_only")]

with SessionWriter.create_with_tools(".", "Summarise the notes", "gpt-4o", "openai", tools, root="runs") as writer:
    writer.append(Message(role="user", content="What is in notes.txt?"))
    call = ToolCall(id="call_1", name="read_file", arguments={"path": "notes.txt"})
    writer.append(Message(role="assistant", content=[call]), usage=Usage(input_tokens=900, output_tokens=40))
    # The run ends here, before the tool has answered.

with EventStore("runs").resume(tools=tools) as writer:
    for orphan in writer.orphans:
        print(f"{orphan.tool_name} has no result; safe to repeat: {orphan.safe_to_repeat}")
    writer.close_orphans()
    print([event.type for event in writer.reader.context()])
    writer.finish("completed")
    print(f"${writer.reader.meta.cost.cost_usd}")

# Prints:
# read_file has no result; safe to repeat: True
# ['message', 'message', 'tool_result']
# $0.00265
