"""Watching and checking what agents spend and do: budgets, repricing and tool calls."""
