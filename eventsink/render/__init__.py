"""Views of sessions and reports. Stored text is untrusted, and stays text in every one of them."""
