"""These modules use every feature at once, for `tests/test_everything_together.py`.

`stories` chooses what happens, `world` runs each of its `operations` in one of the `workers` and keeps the `history`,
and `checks` compares the files with that history.
"""
