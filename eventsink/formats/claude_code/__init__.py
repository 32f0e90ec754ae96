"""This format reads Claude Code's transcripts, from version 1.0 on."""

from eventsink.formats.claude_code.files import NAME, recognise, usual_folder
from eventsink.formats.claude_code.reader import read
from eventsink.formats.claude_code.restoring import restore
from eventsink.formats.common.importer import Importer

IMPORTER = Importer(
    NAME,
    recognise,
    read,
    usual_places=lambda: [usual_folder()],
    version=2,
    suffixes=(".jsonl", ".jsonl.record"),
    restore=restore,
)
