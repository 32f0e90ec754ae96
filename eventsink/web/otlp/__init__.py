"""This package takes spans over OTLP, and files them in sessions."""

from eventsink.extras import require

require("opentelemetry", extra="opentelemetry")
require("opentelemetry.sdk", extra="opentelemetry")
require("opentelemetry.proto", extra="opentelemetry")
