"""The catalog lists the same responses that a cost report adds up."""

import pytest

from eventsink import ModelRequest, Usage, UsageCorrection
from eventsink.index.costs import cost_query


@pytest.mark.also_on_postgres
def test_it_lists_corrected_and_lost_responses_by_session(store, emit):
    emit("a", Usage(uuid="kept", model="gpt-4o", input_tokens=10), Usage(uuid="other", model="o3"))
    emit("a", UsageCorrection(usage_uuid="kept", input_tokens=5), ModelRequest(uuid="lost", model="gpt-4o"))
    emit("b", Usage(model="o3", input_tokens=1))

    [found] = store.internals.catalog.responses(cost_query(store.internals.backend, models="gpt-*"), [])

    assert (found.session.id, found.head) == ("a", store.session("a").meta.head)
    listed = [(each.uuid, each.offset is None, each.cost.input_tokens) for each in found.responses]
    assert listed == [("kept", False, 15), ("lost", True, 0)]
