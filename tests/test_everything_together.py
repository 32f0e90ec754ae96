"""This test uses every feature at once, in real processes that it kills, and compares the files with a model.

`EVENTSINK_LONG_TESTS=1` runs 50 seeds. `EVENTSINK_TEST_SEEDS` chooses others: `200` is the first 200, and `17-17` is
seed 17 alone. A seed fixes what is tried, but not how the processes interleave, so a failure may take several runs to
come back.
"""

import os
import threading
from collections import Counter
from multiprocessing import forkserver
from random import Random

import pytest
from helpers import TESTS
from together import checks, stories
from together.history import Operation
from together.workers import Worker
from together.world import World

ROUNDS = 8


def seeds():
    chosen = os.environ.get("EVENTSINK_TEST_SEEDS", "50" if os.environ.get("EVENTSINK_LONG_TESTS") else "1")
    first, _, last = chosen.rpartition("-")
    return range(int(first or 1), int(last) + 1)


@pytest.mark.parametrize("seed", seeds())
def test_nothing_is_lost_brought_back_repeated_or_miscounted(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "support"))  # a fork server does not inherit `sys.path`
    with World(tmp_path) as world:
        try:
            for round_of_stories in stories.rounds(world, Random(seed), ROUNDS):
                world.at_once(*round_of_stories)
                assert_sound(world)
            for ending in (stories.settle, stories.forget_the_address):
                ending(world)
                assert_sound(world)
        except Exception as error:
            error.add_note(f"Seed {seed} ran these operations, each with when it began and ended:\n{world.history}")
            raise

    operations = world.history.operations.values()
    assert {"emit", "turn", "approve", "delete"} <= {each.name for each in operations if each.is_done}
    print(f"seed {seed}: {len(operations)} operations, {dict(Counter(each.outcome for each in operations))}")


def test_a_killed_worker_is_not_taken_for_a_crashed_one_while_another_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "support"))
    workers, read_signed = [Worker(tmp_path, None)], forkserver.read_signed
    starter = threading.Thread(target=lambda: workers.append(Worker(tmp_path, None)))

    def read_after_another_start(pipe):
        if not starter.ident:
            starter.start()
            starter.join(0.5)  # it must wait for this read
        return read_signed(pipe)

    monkeypatch.setattr(forkserver, "read_signed", read_after_another_start)
    try:
        emit = Operation(1, "emit", ("s",), {"tags": {}, "tokens": 1})
        assert workers[0].run(emit, fatal_change=1, on_point=None) == ("killed", None)
    finally:
        starter.join()
        for worker in workers:
            worker.close()


def assert_sound(world):
    problems = checks.problems(world)
    assert not problems, "\n".join(problems)
