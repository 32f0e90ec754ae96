"""This module lists a session's model requests, and shows what the model was sent in one."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from markupsafe import Markup
from starlette.responses import Response

from eventsink.errors import InvalidArgumentError
from eventsink.events import ModelRequest
from eventsink.render.pages.arguments import readable
from eventsink.render.pages.turns import draw_sent
from eventsink.session.exchanges import read_exchange
from eventsink.transcript.current import CurrentTranscript, IndexedModel
from eventsink.web.screens.session_reading import open_current
from eventsink.web.visit import Visit

PAGE_SIZE = 50


def show_requests(visit: Visit) -> Response:
    page = visit.page_number
    with open_current(visit) as current:
        if visit.text("request"):
            return _show_request(visit, current, page)
        model, turn = current.model, visit.number("turn", -1)
        seqs = requests_in(model, turn) if turn >= 0 else model.requests
        events = ((seq, model.load(model.offset_of(seq)).event) for seq in seqs[(page - 1) * PAGE_SIZE :][:PAGE_SIZE])
        return visit.page(
            "session_requests.html",
            meta=model.state.meta,
            rows=[
                (bisect_right(model.requests, seq), model.turn_at(seq).number, event)
                for seq, event in events
                if isinstance(event, ModelRequest)
            ],
            total=len(model.requests),
            turn=turn,
            page=page,
            has_more=len(seqs) > page * PAGE_SIZE,
            watched=visit.session_id,
        )


def requests_in(model: IndexedModel, turn: int) -> Sequence[int]:
    first, stop = (bisect_left(model.requests, n, key=lambda seq: model.turn_at(seq).number) for n in (turn, turn + 1))
    return model.requests[first:stop]


def _show_request(visit: Visit, current: CurrentTranscript, page: int) -> Response:
    model, number = current.model, visit.number("request", 0)
    if not 0 < number <= len(model.requests):
        raise InvalidArgumentError(f"There is no request {number}. This session has {len(model.requests):,}.")
    record = model.load(model.offset_of(seq := model.requests[number - 1]))
    if not isinstance(record.event, ModelRequest):
        raise current.log.invalid_record(model.offset_of(seq))
    exchange, left_out = read_exchange(current.log, record.fields)
    messages, skipped = exchange.messages, (page - 1) * PAGE_SIZE
    return visit.page(
        "session_request.html",
        meta=model.state.meta,
        exchange=exchange,
        number=number,
        total=len(model.requests),
        turn=model.turn_at(seq).number,
        messages=[(each, Markup(draw_sent(each))) for each in messages[skipped : skipped + PAGE_SIZE]],
        message_count=len(messages),
        left_out=left_out,
        readable=readable,
        watched=visit.session_id,
        page=page,
        has_more=len(messages) > page * PAGE_SIZE,
    )
