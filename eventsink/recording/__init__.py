"""This package holds `RunRecorder`, which has all that adapters share. An adapter adds only a codec and hooks."""
