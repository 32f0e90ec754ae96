"""A program written against one release works in every later one."""

from surface import PINNED, surface


def test_public_names_signatures_and_flags_are_the_pinned_ones():
    """After an addition, run `python tests/surface.py`. A line may only go if a wider one takes its place."""
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())

    assert {"gone": sorted(pinned - now), "new": sorted(now - pinned)} == {"gone": [], "new": []}
