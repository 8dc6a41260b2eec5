"""What tests read off the page, in its file or in a browser."""

import base64
import gzip
import html
import json
import re

import numpy as np

CANVAS = "#timeline canvas"
MS = 1_000_000


class Page:
    def __init__(self, path):
        source = path.read_text()
        packed = re.search(r'id="packed-data"[^>]*>([^<]*)', source)[1]
        self.data = json.loads(gzip.decompress(base64.b64decode(packed)))
        self.markup = source[source.index("<body>") : source.index("<script")].replace("<wbr>", "")
        self.text = " ".join(html.unescape(re.sub("<[^>]*>", " ", self.markup)).split())

    def cells_ms(self, chart):
        return np.array(self.data["charts"][chart]["times"], float) / MS


def text(browser, selector):
    return browser.on(selector, "e.textContent")


def frame(browser):
    return browser.on("#timeline", "[Number(e.dataset.from), Number(e.dataset.to)]")


def tip_at(browser, across, down, selector=CANVAS):
    browser.mouse("Moved", selector, across, down)
    return browser.on("#tip", "e.hidden ? '' : e.textContent")
