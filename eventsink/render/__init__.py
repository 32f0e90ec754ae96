"""This package draws sessions and reports. Stored text is untrusted, and stays text in every view."""
