"""This package is the web app of `eventsink serve`. It draws what the lower layers work out, and has no rules."""
