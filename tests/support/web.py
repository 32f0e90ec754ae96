"""These fixtures run the real web server on a test's store, and open it in a browser."""

import threading
from contextlib import contextmanager

import httpx
import pytest

from eventsink import EventStore
from eventsink.web.server import WebServer


@contextmanager
def serving(root, **options):
    """Yield a server that has a store object of its own, as another process would."""
    with EventStore(root) as store:
        server = WebServer(store, "127.0.0.1", 0, **options)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join()


@pytest.fixture
def server(root):
    with serving(root) as server:
        yield server


@pytest.fixture
def web(server):
    """This is an HTTP client that has the cookie. It waits while the server is still reading."""

    class Client(httpx.Client):
        def get(self, *arguments, **options):
            while (response := super().get(*arguments, **options)).status_code == 202:
                pass
            return response

    cookies = {server.access.cookie: server.access.token}
    with Client(base_url=server.origin, cookies=cookies, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def tab(browser, server):
    """This is a page in Tokyo that has the cookies. A script error, or what the policy blocks, fails the test."""
    context = browser.new_context(base_url=server.origin, timezone_id="Asia/Tokyo")
    cookies = {server.access.cookie: server.access.token, "eventsink-zone": "Asia/Tokyo"}
    context.add_cookies([{"name": name, "value": value, "url": server.origin} for name, value in cookies.items()])
    page, problems = context.new_page(), []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    yield page
    context.close()
    assert problems == []
