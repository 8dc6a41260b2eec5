"""Headless Chromium, driven by its DevTools protocol over a pair of pipes."""

import base64
import json
import os
import select
import subprocess
import tempfile
from itertools import count
from pathlib import Path

_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # CI runs as root, where Chromium's sandbox cannot start.
    "--no-first-run",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
)
_PATIENCE_S = 120
_READY = """new Promise((done, fail) => {
    addEventListener("error", (event) => fail(event.error));
    const look = () => (document.body?.dataset.ready ? done() : setTimeout(look, 20));
    look();
})"""


class Browser:
    """One tab. `errors` and `requests` are those of the page that was opened last."""

    def __init__(self, program="chromium"):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Chromium reads commands from descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        command = [*shell, program, *_FLAGS, f"--user-data-dir={self._profile.name}", "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._numbers, self._unread, self._session = count(1), b"", {}
        self._events = []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process, self._profile:
            self._process.terminate()
            self._process.wait()

    @property
    def errors(self):
        kinds = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")
        return [event["params"] for event in self._events if event["method"] in kinds]

    @property
    def requests(self):
        sent = (e["params"] for e in self._events if e["method"] == "Network.requestWillBeSent")
        urls = (params["request"]["url"] for params in sent)
        return [url for url in urls if not url.startswith(("data:", "blob:"))]

    def open(self, path, width=1280, height=800):
        """Returns once the report has drawn itself."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self._events.clear()
        self.call("Page.navigate", url=Path(path).resolve().as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self._events):
            self._receive()
        assert not self.errors, self.errors
        self.evaluate(_READY)

    def evaluate(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply["exceptionDetails"]
        return reply["result"].get("value")

    def on(self, selector, script):
        """The value of `script`, in which `e` is the first element that `selector` finds."""
        return self.evaluate(f"((e) => {script})(document.querySelector({json.dumps(selector)}))")

    def mouse(self, action, selector, across, down=0.3):
        """`Pressed`, `Moved` or `Released`, at these shares of an element's width and height."""
        box = self.on(selector, "(e.scrollIntoView(), e.getBoundingClientRect().toJSON())")
        x, y = box["x"] + across * box["width"], box["y"] + down * box["height"]
        button = {} if action == "Moved" else {"button": "left", "clickCount": 1}
        self.call("Input.dispatchMouseEvent", type=f"mouse{action}", x=x, y=y, **button)

    def drag(self, selector, start, end):
        for action, across in (("Pressed", start), ("Moved", end), ("Released", end)):
            self.mouse(action, selector, across)

    def slide(self, factor, position):
        move = f"(e.value = {position}, e.dispatchEvent(new Event('input', {{bubbles: true}})))"
        self.on(f"[data-factor='{factor}']", move)

    def screenshot(self, selector="html"):
        """A PNG image of one element."""
        box = self.on(selector, "(scrollTo(0, 0), e.getBoundingClientRect().toJSON())")
        clip = {name: box[name] for name in ("x", "y", "width", "height")} | {"scale": 1}
        reply = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(reply["data"])

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != number:
            pass
        assert "error" not in reply, reply["error"]
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE_S)[0], "Chromium hangs."
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has ended."
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        if "method" in (message := json.loads(text)):
            self._events.append(message)
        return message
