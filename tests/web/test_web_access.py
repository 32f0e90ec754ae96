import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from helpers import eventually, user
from web import serving
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

SCREENS = ["/", "/sessions/chat", "/search?q=secret", "/cost", "/tools", "/nothing"]


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.origin, trust_env=False) as client:
        yield client


def contents(root):
    return {path: path.read_bytes() for path in Path(root, "sessions").rglob("*") if path.is_file()}


def listen(server, query="", **headers):
    headers = {"Cookie": f"{server.access.cookie}={server.access.token}"} | headers
    direct = socket.create_connection(("127.0.0.1", httpx.URL(server.origin).port))  # past any proxy
    address = f"{server.origin.replace('http', 'ws')}/live?{query}"
    return connect(address, additional_headers=headers, sock=direct, close_timeout=0.3)  # old clients wait it out


def test_nothing_is_shown_without_the_token(stranger, server, emit):
    emit("chat", user("a secret"))

    for path in *SCREENS, "/?token=wrong", "/?token=", "/?token=%C3%A9", "/static/../sessions/chat":
        answer = stranger.get(path, headers={"Cookie": f"{server.access.cookie}=wrong"})
        assert (answer.status_code, "a secret" in answer.text) == (401, False), path
    with pytest.raises(InvalidStatus):
        listen(server, Cookie="")


def test_the_token_becomes_a_cookie_and_leaves_the_address(stranger, server):
    answer = stranger.get(f"/sessions/a%2Fb?at=3&token={server.access.token}")

    assert (answer.status_code, answer.headers["location"]) == (303, "/sessions/a%2Fb?at=3")
    assert {"HttpOnly", "SameSite=lax"} <= set(answer.headers["set-cookie"].split("; "))
    assert stranger.get("/").status_code == 200
    assert stranger.get(f"{server.origin}//other.invalid/?token=x").headers["location"] == "/other.invalid/"


def test_the_token_for_the_browsers_command_line_works_once(stranger, server):
    address = f"/?token={server.access.launch_token}"

    assert stranger.get(address).status_code == 303
    stranger.cookies.clear()
    assert stranger.get(address).status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.invalid"}, 400),
        ({"Host": "localhost.rebound.invalid:80"}, 400),
        ({"Host": "["}, 400),
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_the_host_and_the_origin_are_checked(web, headers, status):
    answer = web.get("/", headers=headers)

    assert answer.status_code == status
    assert answer.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self'; ")
    assert answer.headers["cache-control"] == "no-store"


def test_a_proxys_name_can_be_allowed_and_its_cookie_is_secure(root):
    with serving(root, allowed_hosts=["Agents.Example"]) as server:
        headers = {"Host": "agents.example", "X-Forwarded-Proto": "https"}
        answer = httpx.get(server.address, headers=headers, trust_env=False)

    assert (answer.status_code, "Secure" in answer.headers["set-cookie"]) == (303, True)


def test_another_sites_page_cannot_listen_for_changes(server):
    with pytest.raises(InvalidStatus):
        listen(server, Origin="http://127.0.0.1:9")


@pytest.mark.files
def test_the_browser_changes_no_session_and_reads_nothing_outside_the_store(web, store, emit, root):
    emit("chat", user("a secret"))
    store.close()
    before = contents(root)
    Path(root, "..", "outside.css").write_text("private")

    for path in SCREENS:
        assert web.get(path).status_code < 500
        assert {web.request(method, path).status_code for method in ("POST", "PUT", "DELETE")} <= {404, 405}
    for path in "/static/..%2F..%2Foutside.css", "/static/layout.html", "/sessions/..%2F..", "/sessions/?id=../chat":
        assert web.get(path).status_code == 404
    assert contents(root) == before


@pytest.mark.also_on_postgres
def test_a_listener_hears_of_its_own_session_and_leaves_nothing_behind(server, emit):
    feed = server.site.feed
    emit("other", user())
    eventually(lambda: feed.count)
    with listen(server, f"since={feed.count}&session=chat") as one, listen(server, f"since={feed.count}") as every:
        eventually(lambda: len(feed._listeners) == 2)
        emit("other", user())
        assert json.loads(every.recv(30)) == {"notice": ""}
        emit("chat", user())
        assert json.loads(one.recv(30)) == {"notice": ""}
    eventually(lambda: not feed._listeners)


def start(root, *arguments, **environment):
    command = [sys.executable, "-m", "eventsink", "--root", root, "serve", *arguments]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_the_command_prints_its_address_opens_a_browser_and_stops_at_ctrl_c(root):
    browser = Path("browser").absolute()
    browser.write_text(f'#!/bin/sh\necho "$1" > {browser}.new; mv {browser}.new {browser}.txt\n')
    browser.chmod(0o700)
    with start(root, "--port", "0", BROWSER=str(browser)) as process:
        try:
            address = process.stdout.readline().strip()
            eventually(Path("browser.txt").exists)
            opened = Path("browser.txt").read_text().strip()
            for each in address, opened:
                assert "No sessions yet" in httpx.get(each, follow_redirects=True, trust_env=False).text
        finally:
            process.send_signal(signal.SIGINT)

        assert (address.startswith("http://127.0.0.1:"), address == opened) == (True, False)
        assert (process.communicate(timeout=30), process.returncode) == (("", ""), 0)
    assert not Path(root).exists()


def test_a_port_that_is_taken_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", "--no-open", "--port", taken.getsockname()[1], status=1)

    assert "Address already in use" in done.stderr
    assert "Try another --port" in done.stderr
