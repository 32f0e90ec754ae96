"""Each adapter declares what its runtime lets it see and stop."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Abilities:
    """These say which of `RunRecorder`'s guarantees an adapter can give. Each adapter's package has its `ABILITIES`.

    Attributes:
        records_before_sending: A request is stored before it is sent, so a kill cannot hide it.
        sees_partial_responses: The text and counts of a stream that breaks off are kept.
        stops_requests: A budget can refuse any request.
        stops_tools: A tool does not run unless its call is stored, and an approved call runs only once.
        resumes: The runtime can carry on from the stored session.
    """

    records_before_sending: bool = True
    sees_partial_responses: bool = True
    stops_requests: bool = True
    stops_tools: bool = True
    resumes: bool = True
