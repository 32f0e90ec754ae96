"""A stock Firefox, driven through WebDriver BiDi. Playwright needs its own build, or commands that the ESR lacks."""

import json
import os
import subprocess
from contextlib import contextmanager
from itertools import count

from helpers import program
from websockets.sync.client import connect

OFFLINE = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "toolkit.telemetry.enabled": False,
}
KEYS = {"Enter": "\ue006", "Shift": "\ue008", "Escape": "\ue00c", "End": "\ue010"}


@contextmanager
def firefox_page(profile):
    profile.mkdir()
    (profile / "user.js").write_text("".join(f"user_pref({json.dumps(each)[1:-1]});\n" for each in OFFLINE.items()))
    command = [program("firefox-esr"), "--headless", "--remote-debugging-port=0", "--profile", profile]
    environment = {"HOME": str(profile), "PATH": os.environ["PATH"]}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            address = next(line.split()[-1] for line in run.stderr if "WebDriver BiDi listening on" in line)
            run.stderr.close()
            with connect(f"{address}/session", proxy=None) as socket:
                yield FirefoxPage(socket)
        finally:
            run.kill()


class FirefoxPage:
    """This has the few methods of Playwright's page that the tests use."""

    def __init__(self, socket):
        self._socket, self._ids, self._listeners = socket, count(), []
        self.keyboard = self
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(60)))["type"] == "event":
            for listener in self._listeners if reply["params"]["level"] == "error" else ():
                listener(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def _act(self, kind, actions):
        self._send(
            "input.performActions", context=self._context, actions=[{"type": kind, "id": kind, "actions": actions}]
        )

    def on(self, event, listener):
        assert event == "pageerror"
        self._listeners.append(listener)

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def reload(self):
        self._send("browsingContext.reload", context=self._context, wait="complete")

    def set_viewport_size(self, size):
        self._send("browsingContext.setViewport", context=self._context, viewport=size)

    def evaluate(self, function, argument=None):
        source = f"(async () => JSON.stringify(await ({function})({json.dumps(argument)}) ?? null))()"
        done = self._send("script.evaluate", expression=source, target={"context": self._context}, awaitPromise=True)
        assert done["type"] == "success", done
        return json.loads(done["result"]["value"])

    def press(self, chord):
        keys = [KEYS.get(key, key) for key in chord.split("+")]
        downs, ups = ([{"type": kind, "value": key} for key in keys] for kind in ("keyDown", "keyUp"))
        self._act("key", downs + ups[::-1])

    def type(self, text):
        self._act("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    def click(self, selector):
        aim = """async selector => {
            const element = document.querySelector(selector);
            for (;;) {
                const { x, y, width, height } = element.getBoundingClientRect();
                const point = [Math.round(x + width / 2), Math.round(y + height / 2)];
                if (element.contains(document.elementFromPoint(...point))) return point;
                element.scrollIntoView({ block: "center" });
                await new Promise(requestAnimationFrame);
            }
        }"""
        x, y = self.evaluate(aim, selector)
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses])

    def select_option(self, selector, value):
        choose = """([selector, value]) => {
            Object.assign(document.querySelector(selector), { value }).dispatchEvent(new Event("change"));
        }"""
        self.evaluate(choose, [selector, value])
