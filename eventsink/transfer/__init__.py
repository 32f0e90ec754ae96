"""This package runs imports and exports. The `formats` package knows each program's files."""
