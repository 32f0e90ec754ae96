"""Stop an agent once its session has cost more than ten cents."""

from eventsink import Budget, EventBus, EventStore, Message, SessionPersistenceSink, Usage


def alert(status):
    if status.verdict == "over":
        print(f"Over budget: ${status.cost.cost_usd} of ${status.limit_usd}")
    else:
        print("Some of the cost is unknown")


store, bus = EventStore("runs"), EventBus()
with SessionPersistenceSink(store, bus), Budget(store, bus, "0.10", on_alert=alert) as budget:
    steps = 0
    while budget.status("research").verdict == "within":  # earlier runs of this session count too
        steps += 1
        bus.emit(
            "research",
            Message(role="assistant", content="Still looking."),
            Usage(model="gpt-4o", input_tokens=10_000, output_tokens=1_000),
        )
    print(f"Stopped after {steps} steps")

# Prints:
# Over budget: $0.105 of $0.10
# Stopped after 3 steps
