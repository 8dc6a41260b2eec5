"""The report of ten million operations on 1,024 ranks: its size, and its delays in Chromium.

It has a what-if, which doubles the timeline, and noisy work, which compresses badly.
"""

import time
from pathlib import Path
from statistics import median

from tests.views.browser import Chromium
from validation.common.measuring import in_a_worker, timed_simspt
from validation.common.ring import save_ring
from validation.common.study import Figures, Row, Setup

PAGE = "speed.md"
_TIMED = """(async () => {{
    const began = performance.now();
    {};
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - began;
}})()"""
ACTIONS = {
    "redraw": "document.getElementById('whole').click()",
    "zoom": "document.getElementById('zoom-in').click()",
    "move a slider": "const slider = document.querySelector('#sliders input'); slider.stepUp(7);"
    "slider.dispatchEvent(new Event('input', {bubbles: true}))",
}


def measure(setup: Setup) -> Figures:
    setup.need("chromium")
    run, page = Path("ring.sspt"), Path("report.html").absolute()
    operations, ranks = (2_000, 16) if setup.quick else (10**7, 1024)
    operations = in_a_worker(save_ring, run, operations, ranks, 10)
    writing = timed_simspt("report", run, "-o", page, "--delay", f"site0@{ranks // 2}:3=20ms")
    size = {"operations": operations, "megabytes": page.stat().st_size / 1e6}
    return size | writing.cost | {"delays_ms": _browse(page)}


def _browse(page: Path) -> Figures:
    with Chromium() as browser:
        began = time.perf_counter()
        browser.open(page)
        delays = {"open": 1e3 * (time.perf_counter() - began)}
        for name, script in ACTIONS.items():
            delays[name] = median(browser.evaluate(_TIMED.format(script)) for _ in range(3))
        if browser.errors:
            raise RuntimeError(f"The page has errors: {browser.errors}")
    return delays


def rows(figures: Figures) -> list[Row]:
    size, work = figures["megabytes"], f"{figures['operations'] / 1e6:.1f} million operations"
    delays = ", ".join(f"{ms / 1e3:.2g} s to {name}" for name, ms in figures["delays_ms"].items())
    return [
        Row(
            f"`report`, {work}",
            f"{figures['seconds'] / 60:.0f} min, {figures['peak_mb'] / 1e3:.1f} GB",
        ),
        Row("Its size", f"{size:.1f} MB", "15 MB", size <= 15),
        Row("In Chromium", delays),
    ]
