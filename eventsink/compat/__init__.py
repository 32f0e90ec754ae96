"""Two storage APIs that follow other programs' session stores: `JsonlSessionStore` and `SessionManager`."""
