import json

import pytest
from helpers import chained, files_of, fs_of, log_path, meta_file, rewrite, stored, texts, user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.disk.filesystem import read_file, write_all
from eventsink.errors import InvalidArgumentError
from eventsink.testing import MemoryFileSystem


def fill(store, session_id="s"):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for batch in ("a", "b", "c d e", "f", "g"):
            sink.bus.emit(session_id, *map(user, batch.split()))


def edit(store, change, session_id="s"):
    lines = log_path(store, session_id).read_bytes().splitlines(keepends=True)
    log_path(store, session_id).write_bytes(b"".join(change(lines)))
    return lines


def letters(store):
    session = store.session("s")
    found = "".join(texts(session.context()))
    assert found == "".join(texts(session.events(types=es.Message))) == "".join(texts(session.context(last=99)))
    return found


def flip(line):
    return line.replace(b'"role":"user"', b'"role":"usex"')


DAMAGE = {
    "flipped": (lambda x: [*x[:2], flip(x[2]), *x[3:]], 3, "acdefg"),
    "flipped twice running": (lambda x: [*x[:2], flip(x[2]), flip(x[3]), *x[4:]], 3, "adefg"),
    "inside a batch": (lambda x: [*x[:4], flip(x[4]), *x[5:]], 5, "abcefg"),
    "removed": (lambda x: x[:2] + x[3:], 3, "acdefg"),
    "repeated": (lambda x: x[:3] + x[2:], 4, "abcdefg"),
    "swapped": (lambda x: [x[0], x[2], x[1], *x[3:]], 2, "acdefg"),
    "inserted": (lambda x: [*x[:2], b"\n", b"<<<<<<< HEAD\n", *x[2:]], 3, "abcdefg"),
    "zeroed across a line end": (lambda x: [*x[:2], bytes(len(x[2])), *x[3:]], 3, "acdefg"),
    "header": (lambda x: [b"?" + x[0][1:], *x[1:]], 1, "abcdefg"),
    "last line": (lambda x: [*x[:-1], flip(x[-1])], 8, "abcdef"),
    "last newline": (lambda x: [*x[:-1], x[-1][:-1] + b"*"], 8, "abcdef"),
    "two places": (lambda x: [x[0], flip(x[1]), *x[2:6], flip(x[6]), x[7]], 2, "bcdeg"),
    "emptied": (lambda x: [], 1, ""),
}


@pytest.mark.parametrize(("change", "line", "survivors"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_located_and_after_a_repair_every_intact_record_is_read(store, emit, change, line, survivors):
    fill(store)
    edit(store, change)
    damaged = log_path(store).read_bytes()

    first = store.session("s").verify().findings[0]
    offset = sum(map(len, damaged.splitlines(keepends=True)[: line - 1]))
    assert (first.severity, first.file, first.line, first.offset) == ("damage", str(log_path(store)), line, offset)
    assert [each.session_id for each in store.costs().skipped_sessions] == ["s"]
    planned = store.repair("s", dry_run=True)
    assert log_path(store).read_bytes() == damaged

    assert store.repair("s") == planned
    assert log_path(store).read_bytes().startswith(damaged)
    assert store.repair("s") == []
    emit("s", user("z"))
    assert letters(store) == survivors + "z"
    assert len({event.msg_id for event in store.session("s").context()}) == store.session("s").meta.message_count
    verification = store.session("s").verify()
    assert verification.ok
    assert [finding.offset for finding in verification.findings if finding.severity == "loss"] == [
        g.start for g in planned
    ]


@pytest.fixture(scope="module")
def sound():
    store = es.EventStore("/root", fs=MemoryFileSystem())
    fill(store)
    return files_of(store)


def with_log(sound, data):
    store = es.EventStore("/root", fs=sound.fs.after_kill())
    write_all(fs_of(store).open(sound.log, "overwrite"), 0, data)
    return store


def test_any_flipped_byte_is_found_and_costs_only_its_own_record(sound):
    data = read_file(sound.fs, sound.log)
    for offset in range(len(data)):
        store = with_log(sound, data[:offset] + bytes([data[offset] ^ 1 << offset % 7]) + data[offset + 1 :])

        assert not store.session("s").verify().ok, offset
        store.repair("s")
        lost = " abcdefg"[data.count(b"\n", 0, offset)]
        assert (letters(store), store.session("s").verify().ok) == ("abcdefg".replace(lost, ""), True), offset


@given(
    st.lists(st.tuples(st.floats(0, 0.99), st.integers(1, 700), st.sampled_from(b"\0\nx")), min_size=1, max_size=3),
    st.booleans(),
)
def test_overwritten_stretches_cost_only_the_records_that_they_touch(sound, stretches, repair_each):
    original = read_file(sound.fs, sound.log)
    store = with_log(sound, original)
    for fraction, length, byte in stretches:
        start = int(fraction * len(original))
        write_all(fs_of(store).open(sound.log, "overwrite"), start, bytes([byte]) * min(length, len(original) - start))
        if repair_each:
            store.repair("s")
    store.repair("s")

    data = read_file(fs_of(store), sound.log)
    intact = {json.loads(line).get("content", "") for line in original.splitlines(keepends=True) if line in data}
    assert intact - {""} <= set(letters(store))
    assert store.session("s").verify().ok


@pytest.mark.parametrize("key", [b'"ts"', b'"content"'])
def test_a_garbled_record_that_no_hash_can_check_is_stepped_over_too(store, key):
    fill(store)
    garbled = b'"' + b"x" * (len(key) - 2) + b'"'
    edit(store, lambda x: [*x[:2], b"x" * (len(x[2]) - 1) + b"\n", x[3].replace(key, garbled), *x[4:]])
    store.repair("s")

    assert (letters(store), store.session("s").verify().ok) == ("adefg", True)


def test_damage_that_shifts_an_earlier_repair_is_repaired_too(store):
    fill(store)
    edit(store, lambda x: [*x[:6], flip(x[6]), *x[7:]])
    store.repair("s")
    edit(store, lambda x: x[:2] + x[3:])
    store.repair("s")

    assert (letters(store), store.session("s").verify().ok) == ("acdeg", True)


def test_what_an_editor_did_costs_nothing(store):
    fill(store)
    lines = edit(store, lambda x: [line.replace(b"\n", b"\r\n") for line in x])
    with pytest.raises(es.DamagedLogError, match="change them back to LF"):
        store.repair("s")

    log_path(store).write_bytes(b"".join(lines).rstrip())
    store.repair("s")
    assert (letters(store), store.session("s").verify().findings) == ("abcdefg", [])


def test_a_missing_log_is_damage(store):
    fill(store)
    log_path(store).unlink()

    assert "missing" in store.verify()[0].findings[0].message
    assert len(store.repair("s", dry_run=True)) == len(store.repair("s")) == 1
    assert [finding.severity for finding in store.verify()[0].findings] == ["loss"]


def test_an_edited_meta_is_found_and_rebuilt(store, cli):
    fill(store)
    good = meta_file(store)
    files_of(store).meta.write_text(json.dumps(good | {"message_count": 1}))

    assert "disagrees with the log about message_count" in cli("verify", status=1).stdout
    cli("rebuild")
    assert meta_file(store) == good


def test_a_link_that_points_nowhere_is_only_a_note(store, emit):
    emit("s", user(parent_uuid="elsewhere"), user(parent_uuid="later"), user(uuid="later"))

    (finding,) = store.session("s").verify().findings
    assert (finding.severity, finding.line, finding.message[:8]) == ("note", 2, "1 parent")


def test_a_copied_repair_record_hides_nothing(store, emit):
    emit("s", user("a"))
    start = log_path(store).stat().st_size
    emit("s", user("b"))
    emit("s", es.Repair(gaps=[es.Gap(start=start, end=log_path(store).stat().st_size, line=3, reason="r")]))
    store.close()
    edit(store, lambda x: [*x[:2], flip(x[2]), x[3]])

    assert not store.session("s").verify().ok


def test_the_commands_name_a_damaged_session_go_on_and_repair_it(store, cli):
    fill(store, "good")
    fill(store)
    edit(store, DAMAGE["two places"][0])

    listing = cli("ls", "--json", status=1)
    assert ([meta["id"] for meta in json.loads(listing.stdout)], "line 2, offset" in listing.stderr) == (["good"], True)
    assert cli("verify", status=1).stdout.count("s: damage") == 2
    assert [json.loads(line)["session_id"] for line in cli("seal", status=1).stdout.splitlines()] == ["good"]
    assert json.loads(cli("rebuild", "--json", status=1).stdout) == {"rebuilt": ["good"], "failed": ["s"]}
    assert "1 session would be repaired" in cli("repair", "--dry-run").stdout
    assert len(json.loads(cli("repair", "--json").stdout)["sessions"][0]["gaps"]) == 2
    assert cli("verify").stdout.count("s: loss") == 2


def truncate(store):
    rewrite(store, stored(store)[:3])


def recompute(store):
    rewrite(store, [record | {"content": "forged"} if record["seq"] == 3 else record for record in stored(store)])


def replace(store):
    rewrite(store, [stored(store)[0] | {"goal": "other"}, *stored(store)[1:]])


def hide_behind_a_repair(store):
    edit(store, DAMAGE["flipped"][0])
    store.repair("s")


def truncate_then_keep_usage(store):
    truncate(store)
    store.delete("s", keep_usage=True)


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (truncate, "record 8 is gone"),
        (recompute, "rewritten at or before record 8"),
        (replace, "not the log that was sealed"),
        (hide_behind_a_repair, "damaged since the seal"),
        (truncate_then_keep_usage, "did not match the seal"),
        (lambda store: log_path(store).parent.rename(store.root / "away"), "is gone"),
        (lambda store: store.delete("s"), "deleted through eventsink"),
    ],
)
def test_a_seal_catches_what_the_chain_alone_cannot(store, tamper, message):
    fill(store)
    seal = store.seal("s")
    tamper(store)

    assert all(store.verify())
    (result,) = store.verify([seal])
    assert not result.ok
    assert message in result.findings[-1].message


def test_a_seal_allows_later_records_and_the_removal_of_text(store, emit):
    fill(store)
    seals = [store.seal("s")]
    emit("s", user())
    seals.append(store.seal("s"))
    assert [store.session("s").verify([seal]).sealed_records for seal in seals] == [8, 9]

    for _ in range(2):
        store.delete("s", keep_usage=True)
        (result,) = store.verify(seals)
        assert (result.ok, result.sealed_records, [each.severity for each in result.findings]) == (
            True,
            0,
            ["loss"] * 2,
        )


def test_a_seal_covers_only_what_survives_power_loss():
    store = es.EventStore("/root", fs=MemoryFileSystem())
    with es.SessionPersistenceSink(store) as sink:
        sink.bus.emit("s", user())
        seal = store.seal("s")

        assert es.EventStore("/root", fs=fs_of(store).after_power_loss()).verify([seal])[0].sealed_records == 2


def test_seal_files_can_be_appended_to_and_must_hold_seals(store, cli, tmp_path):
    fill(store)
    seals = tmp_path / "seals"
    seals.write_text(cli("seal").stdout + cli("seal", "--json").stdout, encoding="utf-8-sig", newline="\r\n")
    assert "ok; seals cover 8 records" in cli("verify", "--seal", seals).stdout

    log_path(store).write_bytes(chained(stored(store)[:2]))
    assert "sealed record 8 is gone" in cli("verify", "s", "--seal", seals, status=1).stdout
    for text in ("", '{"session_id":"s"}', "nonsense"):
        seals.write_text(text)
        assert "eventsink seal > FILE" in cli("verify", "--seal", seals, status=2).stderr


def test_a_session_id_in_place_of_seals_is_explained(store):
    with pytest.raises(InvalidArgumentError, match=r"store.session\(id\).verify"):
        store.verify("s")
