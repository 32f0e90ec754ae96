from playwright.sync_api import expect
from web import server, tab, web  # noqa: F401

expect.set_options(timeout=20_000)  # a busy machine is slow, and a passing test does not wait
