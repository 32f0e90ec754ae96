"""The line reader that all importers share."""

import json

import pytest
import zstandard
from helpers import jsonl

from eventsink.formats.common.reading import Candidate, SourceReader

A, B = ({"id": n, "text": 'a "}{" \\', "parts": [{"type": "x"}, {"more": {}}], "last": {"n": n}} for n in (1, 2))
WHOLE = json.dumps(B).encode()


@pytest.fixture
def read(tmp_path):
    def read(data, name="a.jsonl"):
        (tmp_path / name).write_bytes(data)
        reader = SourceReader()
        return [line.value for line in reader.lines(tmp_path / name)], reader.bad_lines

    return read


def test_a_record_after_a_torn_one_is_recovered_and_no_part_is_taken_for_a_record(read):
    for cut in range(1, len(WHOLE)):
        torn = WHOLE[:cut]
        for line, found in ((torn + WHOLE, [B]), (WHOLE + torn, [B]), (torn + b"\0\0" + WHOLE, [B]), (torn, [])):
            values, bad = read(jsonl(A) + line + b"\n" + jsonl(A))
            assert (values, [each.line for each in bad]) == ([A, *found, A], [2]), line


@pytest.mark.parametrize("nuls", [1, 2, 3, 4096])
def test_records_between_nuls(read, nuls):
    assert read(b"\0" * nuls + WHOLE + b"\0" * nuls + WHOLE + WHOLE + b"\n")[0] == [B] * 3


@pytest.mark.parametrize("unit", [b'{"a":', b"}", b'"\\', b'\\"}', b"{}x"])
def test_a_long_damaged_line_is_scanned_once(read, unit):
    assert read(jsonl(A) + b"?" + unit * 100_000 + WHOLE + b"\n")[0] == [A, B]


@pytest.mark.parametrize("end", [b"\r", b"\r\n"])
def test_line_ends(read, tmp_path, end):
    first = {"text": "x" * (32 * 1024 - 13)}  # its CR ends the first chunk
    values, bad = read(end.join([json.dumps(first).encode(), WHOLE, b"?", b""]))

    assert (values, [each.line for each in bad]) == ([first, B], [3])
    assert Candidate(tmp_path / "a.jsonl").first_lines == values


def test_compressed_files(read):
    frames = zstandard.compress(jsonl(A)) + zstandard.compress(jsonl(B))
    assert read(frames, "a.jsonl.zst") == ([A, B], [])

    for data, cause in ((frames[:-5], "cut off"), (zstandard.compress(jsonl(A)) + b"garbage", "zstd")):
        values, (bad,) = read(data, "a.jsonl.zst")
        assert (values, cause in bad.reason, bad.unfinished) == ([A], True, False)


def test_a_compressed_file_may_expand_only_so_far(read):
    values, (bad,) = read(zstandard.compress(jsonl(A)) + zstandard.compress(b"x" * 2**24) * 8, "a.jsonl.zst")

    assert (values, "expands more than" in bad.reason) == ([A], True)
