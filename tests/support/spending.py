"""Responses, requests and alerts for the tests of budgets."""

import eventsink as es

ACME, ZETA = {"tenant": "acme"}, {"tenant": "zeta"}


def spend(dollars, **fields):
    return es.Usage(model="m", cost_usd=str(dollars), **fields)


def begin(target, session_id="s", tags=None, **fields):
    """Start a request as an adapter would. The result ends it at a cost. Dropping the result loses the request."""
    recorder = es.RunRecorder(session_id, target, tags=tags)
    with recorder.step() as step:
        request = step.start_request("m", **fields)

    def end(dollars):
        with recorder.step() as step:
            step.finish_request(request, [spend(dollars)])

    end.request = request
    return end


def is_refused(sink, session_id="s", tags=None):
    try:
        begin(sink, session_id, tags)(0)
    except es.BudgetExceededError:
        return True
    return False


def lose_request(emit, session_id, uuid, dollars, **fields):
    """Leave what a process leaves that is killed in the middle of a stream."""
    progress = es.RequestProgress(request_uuid=uuid, usage={"cost_usd": str(dollars)})
    emit(session_id, es.ModelRequest(uuid=uuid, model="m", **fields), progress)


class Alerts(list):
    def __call__(self, status):
        self.append((status.session_id, status.verdict, str(status.cost.cost_usd)))
