"""This package records and resumes a hand-written agent loop. It needs no extra."""

from eventsink.runtimes.loop.recorder import EventSinkRecorder
from eventsink.runtimes.loop.request import RecordedRequest
from eventsink.runtimes.loop.rerunning import rerun
from eventsink.runtimes.loop.tools import RecordedCall

__all__ = ["EventSinkRecorder", "RecordedCall", "RecordedRequest", "rerun"]
