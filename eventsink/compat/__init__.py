"""This package holds two storage APIs modelled on other programs': `JsonlSessionStore` and `SessionManager`."""
