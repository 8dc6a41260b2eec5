"""Measure the report of ten million operations on 1,024 ranks: its size, and Chromium's delays.

python validation/report_size.py [OPERATIONS [KEEP.html]]

It has a what-if, which doubles the timeline, and noisy work, which compresses badly.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from browser import Browser
from screen_speed import as_recorded, ring

import simspt

SITES, RANKS = 10, 1024
TARGET_MB = 15
_TIMED = """(async () => {{
    const began = performance.now();
    {};
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - began;
}})()"""
ACTIONS = {
    "draw the whole run": "document.getElementById('whole').click()",
    "zoom in": "document.getElementById('zoom-in').click()",
    "move a slider": "const slider = document.querySelector('#sliders input'); slider.stepUp(7);"
    "slider.dispatchEvent(new Event('input', {bubbles: true}))",
}


def write(path, operations):
    graph = as_recorded(ring(SITES, operations, RANKS))
    print(f"Writing the report of {len(graph.ops):,} operations. This takes minutes.", flush=True)
    began = time.perf_counter()
    result = simspt.report(graph, path, delay={"site0@512:3": "20ms"})
    seconds, usage = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF)
    print(
        f"{len(graph.ops):,} operations on {graph.ranks:,} ranks, aggregated: {result.aggregated}"
    )
    print(f"written in {seconds:.0f} s, with {usage.ru_maxrss * 1024 / 1e9:.1f} GB at the peak")
    print(f"size: {result.bytes / 1e6:.1f} MB; the target is {TARGET_MB} MB", flush=True)
    return result.bytes


def browse(path):
    with Browser() as browser:
        began = time.perf_counter()
        browser.open(path)
        print(f"open and draw everything: {time.perf_counter() - began:.1f} s")
        for name, script in ACTIONS.items():
            times = sorted(browser.evaluate(_TIMED.format(script)) for _ in range(3))
            print(f"{name}: {times[1]:.0f} ms (median of 3)")
        return browser.errors


def main(operations=10_000_000, keep=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(keep or Path(folder, "large.html"))
        size, errors = write(path, int(operations)), browse(path)
    if errors or size > TARGET_MB * 1e6:
        sys.exit(f"Missed. Errors in the console: {errors}")


if __name__ == "__main__":
    main(*sys.argv[1:])
