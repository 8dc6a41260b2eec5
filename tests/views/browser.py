"""Headless Chromium and Firefox behind one interface. Neither may reach a network."""

import base64
import json
import os
import select
import subprocess
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from websockets.sync.client import connect

_CHROMIUM_FLAGS = (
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
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.connectivity-service.enabled": False,
    "network.captive-portal-service.enabled": False,
    "dom.w3c_touch_events.enabled": 1,
    "dom.ipc.processPrelaunch.enabled": False,
    "ui.useOverlayScrollbars": 1,
}
_KEYS = {  # WebDriver's code for each, and Windows's.
    "Enter": ("\ue006", 13),
    "Escape": ("\ue00c", 27),
    "Backspace": ("\ue003", 8),
    "ArrowLeft": ("\ue012", 37),
    "ArrowUp": ("\ue013", 38),
    "ArrowRight": ("\ue014", 39),
    "ArrowDown": ("\ue015", 40),
}
_PATIENCE_S = 120
_NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
_IN_VIEW = "(e.scrollIntoView({block: 'nearest'}), e.getBoundingClientRect().toJSON())"


class Browser:
    """One tab. `errors` and `requests` are those of the page that was opened last."""

    def __init__(self):
        self._numbers, self._events, self._session = count(1), [], {}
        self._held = ExitStack()
        profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._profile = Path(self._held.enter_context(profile))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._held.close()

    @property
    def requests(self):
        sent = (e["params"]["request"]["url"] for e in self._events if e["method"] == self._REQUEST)
        return [url for url in sent if not url.startswith(("data:", "blob:", "file:"))]

    @property
    def errors(self):
        return [event["params"] for event in self._events if event["method"] in self._ERRORS]

    def open(self, path, width=1280, height=800):
        """Returns once the report has drawn itself."""
        self._events.clear()
        self._navigate(Path(path).resolve().as_uri(), width, height)
        deadline = time.monotonic() + _PATIENCE_S
        while not (self.evaluate("document.body.dataset.ready") or self.errors):
            assert time.monotonic() < deadline, "The page never gets ready."
            self.evaluate(_NEXT_FRAME)
        assert not self.errors, self.errors

    def on(self, selector, script):
        """The value of `script`, in which `e` is the first element that `selector` finds."""
        return self.evaluate(f"((e) => {script})(document.querySelector({json.dumps(selector)}))")

    def on_all(self, selector, script):
        every = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{every}.map((e) => {script})")

    def mouse(self, action, selector, across, down=0.3):
        """`Pressed`, `Moved` or `Released`, at these shares of an element's width and height."""
        self._mouse(action, *self._place(selector, across, down))

    def click(self, selector, across=0.5, down=0.5):
        place = self._place(selector, across, down)
        for action in ("Moved", "Pressed", "Released"):
            self._mouse(action, *place)

    def drag(self, selector, start, end):
        for action, across in (("Pressed", start), ("Moved", end), ("Released", end)):
            self.mouse(action, selector, across)

    def tap(self, selector, across=0.5, down=0.5):
        self._touch([[self._place(selector, across, down)]])
        self.evaluate(_NEXT_FRAME)

    def pinch(self, selector, before, after, down=0.3):
        """Two fingers, which go from two shares of the element's width to two others."""
        halfway = [(first + last) / 2 for first, last in zip(before, after, strict=True)]
        stages = before, halfway, after
        self._touch([[self._place(selector, x, down) for x in fingers] for fingers in stages])
        self.evaluate(_NEXT_FRAME)

    def press(self, selector, *keys):
        self.on(selector, "e.focus()")
        for key in keys:
            self._key(key)

    def slide(self, factor, position):
        move = f"(e.value = {position}, e.dispatchEvent(new Event('input', {{bubbles: true}})))"
        self.on(f"[data-factor='{factor}']", move)

    def screenshot(self, selector="html"):
        """A PNG image of one element."""
        box = self.on(selector, "(scrollTo(0, 0), e.getBoundingClientRect().toJSON())")
        clip = {name: box[name] for name in ("x", "y", "width", "height")}
        return base64.b64decode(self._capture(clip)["data"])

    def call(self, method, **params):
        number = next(self._numbers)
        self._send(json.dumps({"id": number, "method": method, "params": params, **self._session}))
        while (reply := self._receive()).get("id") != number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _start(self, command, **options):
        self._process = self._held.enter_context(subprocess.Popen(command, **options))
        self._held.callback(self._process.terminate)

    def _receive(self):
        if "method" in (message := json.loads(self._read())):
            self._events.append(message)
        return message

    def _place(self, selector, across, down):
        box = self.on(selector, _IN_VIEW)
        return round(box["x"] + across * box["width"]), round(box["y"] + down * box["height"])


class Chromium(Browser):
    """Driven by its DevTools protocol over a pair of pipes."""

    _ERRORS = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")
    _REQUEST = "Network.requestWillBeSent"

    def __init__(self, program="chromium"):
        super().__init__()
        # Chromium reads commands from descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        flags = [*_CHROMIUM_FLAGS, f"--user-data-dir={self._profile}", "about:blank"]
        self._start([*shell, program, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._unread = b""
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def evaluate(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply["exceptionDetails"]
        return reply["result"].get("value")

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        self.evaluate(_NEXT_FRAME)

    def _navigate(self, url, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Page.navigate", url=url)
        while not any(event["method"] == "Page.loadEventFired" for event in self._events):
            self._receive()

    def _mouse(self, action, x, y):
        button = {} if action == "Moved" else {"button": "left", "clickCount": 1}
        self.call("Input.dispatchMouseEvent", type=f"mouse{action}", x=x, y=y, **button)

    def _touch(self, stages):
        kinds = ["touchStart", *["touchMove"] * (len(stages) - 1), "touchEnd"]
        for kind, fingers in zip(kinds, [*stages, []], strict=True):
            points = [{"id": each, "x": x, "y": y} for each, (x, y) in enumerate(fingers)]
            self.call("Input.dispatchTouchEvent", type=kind, touchPoints=points)

    def _key(self, key):
        code = _KEYS[key][1] if key in _KEYS else ord(key.upper())
        text = {"Enter": "\r"}.get(key, "" if key in _KEYS else key)
        pressed = {"key": key, "windowsVirtualKeyCode": code}
        self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **pressed)
        self.call("Input.dispatchKeyEvent", type="keyUp", **pressed)

    def _capture(self, clip):
        clip |= {"scale": 1}
        return self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)

    def _send(self, text):
        self._process.stdin.write(text.encode() + b"\0")
        self._process.stdin.flush()

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE_S)[0], "Chromium hangs."
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has ended."
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        return text


class Firefox(Browser):
    """Driven by WebDriver BiDi, on the port of this machine that it notes in its profile."""

    _ERRORS = ("log.entryAdded",)
    _REQUEST = "network.beforeRequestSent"

    def __init__(self, program="firefox-esr"):
        super().__init__()
        lines = (f"user_pref({json.dumps(each)[1:-1]});\n" for each in _FIREFOX_PREFERENCES.items())
        (self._profile / "user.js").write_text("".join(lines))
        flags = ["--headless", "--no-remote", "--remote-debugging-port=0", "--profile"]
        self._start(
            [program, *flags, self._profile],
            env=os.environ | {"HOME": str(self._profile)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        address = f"ws://127.0.0.1:{self._port()}/session"
        limits = {"max_size": None, "ping_interval": None, "open_timeout": _PATIENCE_S}
        self._socket = self._held.enter_context(connect(address, proxy=None, **limits))
        self.call("session.new", capabilities={})
        self._tab = {"context": self.call("browsingContext.create", type="tab")["context"]}
        events = [*self._ERRORS, self._REQUEST]
        self.call("session.subscribe", events=events, contexts=[*self._tab.values()])

    def evaluate(self, script):
        as_json = f"Promise.resolve({script}).then((value) => JSON.stringify(value ?? null))"
        reply = self.call(
            "script.evaluate", expression=as_json, target=self._tab, awaitPromise=True
        )
        assert reply["type"] == "success", reply["exceptionDetails"]
        return json.loads(reply["result"]["value"])

    def _port(self):
        note, deadline = self._profile / "WebDriverBiDiServer.json", time.monotonic() + _PATIENCE_S
        while not (note.exists() and note.read_text().rstrip().endswith("}")):
            assert self._process.poll() is None, "Firefox has ended."
            assert time.monotonic() < deadline, "Firefox hangs."
            time.sleep(0.05)
        return json.loads(note.read_text())["ws_port"]

    def _navigate(self, url, width, height):
        viewport = {"width": width, "height": height}
        self.call("browsingContext.setViewport", **self._tab, viewport=viewport)
        self.call("browsingContext.navigate", **self._tab, url=url, wait="complete")

    def _mouse(self, action, x, y):
        button = {"Pressed": [_button("Down")], "Released": [_button("Up")]}.get(action, [])
        self._perform({"type": "pointer", "id": "mouse", "actions": [_move(x, y), *button]})

    def _touch(self, stages):
        finger = {"type": "pointer", "parameters": {"pointerType": "touch"}}
        fingers = []
        for each, (first, *rest) in enumerate(zip(*stages, strict=True)):
            actions = [_move(*first), _button("Down"), *(_move(*at) for at in rest), _button("Up")]
            fingers.append(finger | {"id": f"finger {each}", "actions": actions})
        self._perform(*fingers)

    def _key(self, key):
        value = _KEYS[key][0] if key in _KEYS else key
        actions = [{"type": kind, "value": value} for kind in ("keyDown", "keyUp")]
        self._perform({"type": "key", "id": "keyboard", "actions": actions})

    def _perform(self, *sources):
        self.call("input.performActions", **self._tab, actions=sources)

    def _capture(self, clip):
        area = {"origin": "document", "clip": clip | {"type": "box"}}
        return self.call("browsingContext.captureScreenshot", **self._tab, **area)

    def _send(self, text):
        self._socket.send(text)

    def _read(self):
        return self._socket.recv(_PATIENCE_S)


def _move(x, y):
    return {"type": "pointerMove", "x": x, "y": y}


def _button(way):
    return {"type": f"pointer{way}", "button": 0}
