"""This package records and resumes a hand-written agent loop. It needs no extra."""

from eventsink.recording.abilities import Abilities
from eventsink.runtimes.loop.recorder import EventSinkRecorder
from eventsink.runtimes.loop.request import RecordedRequest
from eventsink.runtimes.loop.rerunning import rerun
from eventsink.runtimes.loop.tools import RecordedCall

ABILITIES = Abilities()

__all__ = ["ABILITIES", "EventSinkRecorder", "RecordedCall", "RecordedRequest", "rerun"]
