"""This package sends sessions to a tracing backend, as GenAI traces over OTLP."""
