"""Each module here is one screen. It has a list of `routes`, which `web/app.py` serves."""
