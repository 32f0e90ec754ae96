"""The store against a simple model of it. `make test-long` runs many more examples."""

from decimal import Decimal

import pytest
from helpers import files_of, fs_of, user
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import eventsink as es
from eventsink.disk.filesystem import write_all
from eventsink.testing import MemoryFileSystem

lanes = st.sampled_from([None, "child"])
# What a power cut leaves depends on when the background sync ran, so no draw may depend on the model.
picks = st.integers(0, 999)


class Recording(RuleBasedStateMachine):
    """The model is a list of batches, each with the contexts that it leaves behind."""

    def __init__(self, store):
        super().__init__()
        self.steps = [([], {None: [], "child": []})]
        self.synced = 1
        self.open(store, "written")

    def open(self, store, durability):
        self.store, self.durability = store, durability
        self.sink = es.SessionPersistenceSink(store, strict=True, durability=durability)

    def teardown(self):
        self.sink.close()

    @property
    def history(self):
        return [event for batch, _ in self.steps for event in batch]

    def context(self, lane):
        return self.steps[-1][1][lane]

    def step(self, batch, lane, context):
        self.sink.bus.emit("s", *batch)
        self.steps.append((batch, self.steps[-1][1] | {lane: context}))
        if self.durability == "synced":
            self.synced = len(self.steps)

    @rule(
        lane=lanes,
        texts=st.lists(st.text(max_size=5), min_size=1, max_size=3),
        cents=st.lists(st.integers(0, 99), max_size=2),
    )
    def emit(self, lane, texts, cents):
        messages = [user(text, agent_id=lane) for text in texts]
        usage = [es.Usage(model="m", cost_usd=Decimal(cent) / 100) for cent in cents]
        self.step(messages + usage, lane, self.context(lane) + messages)

    @rule(pick=picks)
    def resend(self, pick):
        self.sink.bus.emit("s", *self.steps[pick % len(self.steps)][0])

    @rule(lane=lanes, pick=picks)
    def rewind(self, lane, pick):
        earlier = self.steps[pick % len(self.steps)][1][lane]
        self.step([es.ContextSet(agent_id=lane, ranges=[event.uuid for event in earlier])], lane, earlier)

    @rule(pick=picks, to_the_end=st.booleans())
    def remove_or_move(self, pick, to_the_end):
        if not (context := self.context(None)):
            return
        chosen = context[pick % len(context)]
        change = es.ContextSet(**{"append" if to_the_end else "remove": [chosen.uuid]})
        self.step(
            [change], None, [event for event in self.context(None) if event is not chosen] + [chosen] * to_the_end
        )

    @rule(lane=lanes, keep=st.integers(0, 3), summary_first=st.booleans())
    def compact(self, lane, keep, summary_first):
        summary, recent = user("summary", agent_id=lane), self.context(lane)[::-1][:keep]
        kept = [event for event in self.history if event in recent]
        boundary = es.CompactionBoundary(agent_id=lane, summary_uuid=summary.uuid, kept_uuids=[e.uuid for e in kept])
        self.step([summary, boundary] if summary_first else [boundary, summary], lane, [summary, *kept])

    def stored(self):
        return self.store.session("s").events()[1:] if "s" in self.store else []

    @invariant()
    def agrees_with_the_model(self):
        assert [event.uuid for event in self.stored()] == [event.uuid for event in self.history]
        if not self.history:
            return
        session = self.store.session("s")
        for lane in (None, "child"):
            expected = [(event.uuid, event.text) for event in self.context(lane)]
            assert [(event.uuid, event.text) for event in session.context(lane)] == expected
            assert [(event.uuid, event.text) for event in session.context(lane, last=2)] == expected[-2:]
        assert session.meta.cost.cost_usd == sum(event.cost_usd for event in self.history if event.type == "usage")
        assert session.meta.message_count == sum(event.type == "message" for event in self.history)
        assert session.verify().ok


class OnFiles(Recording):
    def __init__(self):
        super().__init__(es.EventStore("/root", fs=MemoryFileSystem()))

    @rule(durability=st.sampled_from(["written", "synced"]), lose_checkpoint=st.booleans())
    def reopen(self, durability, lose_checkpoint):
        holder = self.store.internals.backend.session("s").holder()
        had_written = holder and holder.is_alive
        self.sink.close()
        self.synced = len(self.steps) if had_written else self.synced
        folder = files_of(self.store)
        if lose_checkpoint and folder.fs.stamp(folder.checkpoint):
            folder.fs.remove(folder.checkpoint)
        self.open(es.EventStore("/root", fs=folder.fs), durability)

    @rule(fragment=st.sampled_from([b"", b'{"seq":', b"\0\0"]))
    def kill(self, fragment):
        fs = fs_of(self.store).after_kill()
        if len(self.steps) > 1:
            write_all(fs.open(files_of(self.store).log, "append"), 0, fragment)
        self.sink.close()
        self.open(es.EventStore("/root", fs=fs), self.durability)

    @rule(kept=st.integers(0, 1500))
    def lose_power(self, kept):
        fs = fs_of(self.store).after_power_loss(kept)
        self.sink.close()
        self.open(es.EventStore("/root", fs=fs), self.durability)
        count = len(self.stored())
        while len(self.history) > count:
            self.steps.pop()
        assert len(self.steps) >= self.synced


class OnPostgres(Recording):
    """Each pool size makes a replica of its own, which takes the session from the others as another process would."""

    def __init__(self, url):
        self.replicas = [es.EventStore(f"{url}&pool_size={size}") for size in (2, 3)]
        super().__init__(self.replicas[0])

    def teardown(self):
        for replica in self.replicas:
            replica.close()

    @rule(replica=st.integers(0, 1), durability=st.sampled_from(["written", "synced"]))
    def move(self, replica, durability):
        self.open(self.replicas[replica], durability)

    @rule(lose_checkpoint=st.booleans())
    def reopen(self, lose_checkpoint):
        self.store.close()
        if lose_checkpoint:
            self.store.internals.backend.database.run("UPDATE {schema}.snapshots SET checkpoint = NULL")

    @rule()
    def kill(self):
        with self.store.internals.writers.borrow("s") as engine:
            engine.abandon()
            engine.log.release(clean=False)


TestRecording = OnFiles.TestCase


@pytest.mark.on_postgres
def test_recording_on_postgres(new_root):
    fewer = settings(max_examples=settings().max_examples // 10)
    run_state_machine_as_test(lambda: OnPostgres(new_root()), settings=fewer)
