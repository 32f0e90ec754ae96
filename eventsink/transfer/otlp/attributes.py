"""These are the attributes in which an exported span carries what the GenAI conventions cannot say."""

LOG_ID = "eventsink.log_id"  # every exported span has it
PROGRAM = "eventsink.program"
PARENT_SESSION = "eventsink.parent_session_id"
SESSION_NAME = "eventsink.session_name"
SESSION_TAGS = "eventsink.session_tags"  # as JSON
PROMPTED_AT = "eventsink.prompted_at"  # when the span's turn began
TAG_PREFIX = "eventsink.tag."
USAGE = "eventsink.usage"  # the usage record, as JSON
CORRECTION = "eventsink.correction"  # a correction to that record, as JSON
OUTCOME = "eventsink.tool.outcome"
