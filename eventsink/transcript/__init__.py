"""This package is the one model of a session as a person reads it. Every view only draws it.

`entries` says what each record means: its turn, its tool calls, the turn that pays for it, and whether it is
bookkeeping. The terminal prints entries in order. `model` nests the same entries into the turns of `items`, which
Markdown and the page draw. `voices` tells people from runtimes. `reading` and `excerpt` choose the part of a
log to read.

All text here is as it was recorded, so a view must make it safe.
"""
