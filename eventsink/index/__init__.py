"""Questions that span sessions."""
