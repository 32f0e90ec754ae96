"""This format reads and writes Recursive's sessions.

A session is a folder with `.meta.json` and `transcript.jsonl`, an export document, or the older single file.
"""

from eventsink.formats.common.importer import ExportFormat
from eventsink.formats.recursive.read import NAME, read, recognise
from eventsink.formats.recursive.write import write

IMPORTER = ExportFormat(NAME, recognise, read, write=write, rewrites_files=True)
