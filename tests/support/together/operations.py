"""Each public function here is one thing that a user does. It runs in a worker, and is given a `Job`."""

import asyncio
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from services.langgraph import LangGraphService
from services.loop import LoopService
from services.openai_agents import OpenAIAgentsService
from services.pydantic_ai import PydanticAIService

import eventsink
from eventsink import Message, SessionPersistenceSink, SessionStarted, SessionUpdated, Usage, relay
from together.history import BACKUP, CENTRE, EVERYWHERE, HOST, marker

_SERVICES = {each.PROGRAM: each for each in (LoopService, OpenAIAgentsService, PydanticAIService, LangGraphService)}


def emit(job, *, tags, tokens, lenient=False, synced=False, is_old=False):
    when = {"ts": datetime.now(UTC) - timedelta(days=400)} if is_old else {}
    label = SessionStarted(tags=tags, **when) if is_old else SessionUpdated(tags=tags, from_now_on=True)
    message = Message(role="user", content=marker(job.number, "note"), **when)
    usage = Usage(model="gpt-4o", output_tokens=tokens, tags=tags, **when)
    with _sink(job, lenient, durability="synced" if synced else "written") as sink:
        sink.bus.emit(job.sessions[0], label, message, usage)
        job.reach("emitted")


def turn(job, *, stream=False, **options):
    with _service(job, **options) as service:
        asyncio.run(service.turn(marker(job.number, "prompt"), stream=stream))


def approve(job, **options):
    """Approve the call that waits, and return whether there was one."""

    async def work(service):
        try:
            resume = await service.prepare_approval()
        except Exception:
            if job.store(HOST).session(service.SESSION_ID).calls_awaiting_approval():
                raise
            return False
        job.reach("prepared")
        await resume()
        return True

    with _service(job, needs_approval=True, **options) as service:
        return asyncio.run(work(service))


def delete(job, *, place, tags=None, older_than=None, **options):
    """Return the ids of the sessions that were deleted."""
    if place == EVERYWHERE:
        report = asyncio.run(relay.erase(job.store(HOST), job.server, job.sessions, wait=0, **options))
        if report.skipped_sessions:
            raise eventsink.EventSinkError(str(report.skipped_sessions))
        return job.sessions
    session_id = None if tags or older_than else job.sessions[0]
    return job.store(place).delete(session_id, tags=tags, older_than=older_than, **options)


def repair(job):
    return len(job.store(HOST).repair(job.sessions[0]))


def read(job, *, place):
    """Fill the search index and the catalog, which then hold text too."""
    job.store(place).search("parcel")
    job.store(place).costs()


def backup(job):
    """Return the ids of the sessions that were not copied whole."""
    return [each.session_id for each in eventsink.backup(job.store(HOST), job.folder / BACKUP).problems]


def ship(job, *, from_seq=None):
    """Return the ids of the sessions that were not sent whole."""
    return _skipped(asyncio.run(relay.ship(job.store(HOST), job.server, from_seq=from_seq)))


def collect(job):
    """Return the ids of the sessions whose records are held back."""
    report = asyncio.run(relay.collect(job.store(CENTRE), job.server))
    return _skipped(report) + [gap.session_id for gap in report.gaps]


def purge(job):
    """Follow up the earlier erasures, and return whatever they have not reached."""
    report = asyncio.run(relay.erase(job.store(HOST), job.server, wait=0))
    return [] if report.ok else [report.to_json()]


def _skipped(report):
    return [each.session_id for each in report.skipped_sessions]


def _sink(job, lenient, **options):
    """A lenient sink is impatient, so that it often has a backlog. Closing it acknowledges its events."""
    policy = {"lock_timeout": 0.1} if lenient else {"strict": True}
    return SessionPersistenceSink(job.store(HOST), **policy, **options)


@contextmanager
def _service(job, *, program, api, url, tags, lenient=False, needs_approval=False):
    def refund(phone):
        with (job.folder / "refunds").open("a") as refunds:
            refunds.write(f"{phone}\n")
        job.reach("tool")
        return marker(job.number, "result")

    with _sink(job, lenient) as sink, eventsink.tagged(**tags):
        service = _SERVICES[program](sink, url, api, tool=refund, needs_approval=needs_approval)
        service.SESSION_ID = job.sessions[0]
        yield service
