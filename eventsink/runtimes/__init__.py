"""Adapters for agent runtimes. Each needs its extra, and is imported only when it is used."""
