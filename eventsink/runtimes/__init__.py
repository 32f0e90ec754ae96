"""This package holds the adapters for agent runtimes. Each is imported only when used, and most need an extra."""
