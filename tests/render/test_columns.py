import pytest

from eventsink.render.columns import Column, table_lines
from eventsink.render.text import short_id

UUID = "726c4bb7-da2c-4ef6-b2e1-669f166434f8"


def listing(ids, room):
    columns = [
        Column("session", ids, "text", abridge=short_id),
        Column("updated", ["2026-12-27 11:43"] * len(ids), "label", 2),
        Column("name", ["Explain what an idempotency key is"] * len(ids), "note", 1),
        Column("cost", ["$0.1545"] * len(ids)),
    ]
    return list(table_lines(columns, room))


def test_one_long_id_is_folded_and_pushes_no_column_out():
    lines = listing([f"chat-{n}" for n in range(40)] + ["x" * 70], 80)

    assert lines[0].split() == ["session", "updated", "name", "cost"]
    assert "Explain what an idempotency key is" in lines[2]
    assert "".join(line.split()[0] for line in lines[42:]) == "x" * 70


@pytest.mark.parametrize("room", range(20, 130, 7))
def test_a_table_never_passes_its_room(room):
    assert max(map(len, listing([UUID, "x" * 70, "語" * 9], room))) <= room


def test_an_id_is_shortened_only_to_a_prefix():
    ids = [UUID, f"session_{UUID}", f"{UUID}-fork", "chat-1"]

    assert list(map(short_id, ids)) == [UUID[:18], f"session_{UUID[:18]}", f"{UUID}-fork", "chat-1"]
