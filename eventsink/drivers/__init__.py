"""Cost drivers say what a bill's money went on. docs/drivers.md states the method.

`conversation` reads a log into requests and what each was sent, and `pieces` says what each message is made of.
`prompts` shares the cost of input among those pieces, and `misses` finds what a cache should have held. `attribution`
divides one session's bill among the `kinds`, and `report` adds the sessions up.
"""
