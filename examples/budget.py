"""Give a tenant ten cents a month, warn at five, and stop its agent when the money is spent."""

from eventsink import Budget, BudgetExceededError, EventStore, SessionPersistenceSink, tagged
from eventsink.runtimes.loop import EventSinkRecorder


def warn(status):
    print(f"{status.tags['tenant']} has spent ${status.cost.cost_usd}")


def work_on(ticket, sink):
    messages = [{"role": "user", "content": "Where is my parcel?"}]
    with EventSinkRecorder(ticket, sink).request(messages, model="gpt-4o") as request:
        # Your client's call goes here. It is not reached if a budget refuses.
        request.response = {"model": "gpt-4o", "usage": {"prompt_tokens": 10_000, "completion_tokens": 1_000}}
        messages.append({"role": "assistant", "content": "It left this morning."})


store = EventStore("runs")
with SessionPersistenceSink(store) as sink:
    Budget(store, sink.bus, "0.05", tags={"tenant": "acme"}, period="month", on_alert=warn)
    Budget(store, sink.bus, "0.10", tags={"tenant": "acme"}, period="month", enforce=True)

    for number, tenant in enumerate(["acme", "acme", "acme", "acme", "zeta"], 1):
        try:
            with tagged(tenant=tenant):
                work_on(f"ticket-{number}", sink)
            print(f"Ticket {number} of {tenant} is answered")
        except BudgetExceededError as error:
            print(f"Ticket {number} of {tenant} must wait: ${-error.status.remaining_usd} over")

# Prints:
# Ticket 1 of acme is answered
# acme has spent $0.07
# Ticket 2 of acme is answered
# Ticket 3 of acme is answered
# Ticket 4 of acme must wait: $0.005 over
# Ticket 5 of zeta is answered
