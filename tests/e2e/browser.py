"""Headless Chromium, driven over its DevTools pipe with the standard library alone."""

import base64
import itertools
import json
import os
import select
import shutil
import subprocess
from pathlib import Path

import pytest
from serving import PATIENCE, wait_until

FLAGS = [
    "--headless",
    "--no-sandbox",  # its sandbox refuses to run as root
    "--no-zygote",
    "--disable-gpu",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]


class Browser:
    """A context manager for one tab. `events` gathers what the tab reports."""

    def __init__(self, profile):
        program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
        if not program:
            pytest.skip("Chromium is not installed")
        # Chromium reads commands from descriptor 3 and answers on 4.
        wiring = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        command = [*wiring, program, *FLAGS, f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.ids, self.unread, self.events, self.session = itertools.count(1), b"", [], {}

    def __enter__(self):
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        return self

    def __exit__(self, *_):
        self.process.stdin.close()  # which ends it, with its helper processes
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium does not answer"
            more = self.process.stdout.read(1 << 20)
            assert more, "Chromium has ended"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **params):
        sent = {"id": next(self.ids), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(sent).encode() + b"\0")
        while (message := self.receive()).get("id") != sent["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def run(self, script):
        result = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def wait(self, script):
        return wait_until(lambda: self.run(script), script)

    def open(self, url):
        loads = len(self.seen("Page.loadEventFired"))
        self.call("Page.navigate", url=url)
        wait_until(lambda: self.call("Page.enable") or len(self.seen("Page.loadEventFired")) > loads, url)

    def screen(self, width, height, phone=False, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1}
        self.call("Emulation.setDeviceMetricsOverride", **size, mobile=phone)
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def all(self, selector, what="textContent"):
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.{what})")

    def click(self, selector):
        """With the mouse, so it fails to work on what is hidden or covered."""
        box = self.all(selector, "getBoundingClientRect().toJSON()")[-1]
        assert box["width"], f"{selector} is hidden"
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, **place, button="left", clickCount=1)

    def type(self, selector, text):
        """Replaces a field's text and presses Enter."""
        self.click(selector)
        self.all(selector, "select()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def choose_files(self, selector, *paths):
        node = self.call("Runtime.evaluate", expression=f"document.querySelector({json.dumps(selector)})")
        self.call("DOM.setFileInputFiles", files=list(map(str, paths)), objectId=node["result"]["objectId"])

    def screenshot(self, name):
        """Only if INGOT_SCREENSHOTS names a folder."""
        if folder := os.environ.get("INGOT_SCREENSHOTS"):
            image = self.call("Page.captureScreenshot")["data"]
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, f"{name}.png").write_bytes(base64.b64decode(image))
