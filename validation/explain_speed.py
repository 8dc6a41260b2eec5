"""Time `simspt explain` on ten million operations, as a whole process, and measure its memory.

python validation/explain_speed.py [OPERATIONS]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from screen_speed import as_recorded, ring

SITES, RANKS = 100, 256
TARGET_S, TARGET_GB = 60, 4


def save(path, operations):
    graph = as_recorded(ring(SITES, operations, RANKS))
    graph.save(path)
    return len(graph.ops), len(graph.sends)


def explain(path):
    """The result, the seconds that it took, and the resources that it used."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "simspt", "explain", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("simspt explain failed.")
    return json.loads(output), time.perf_counter() - began, usage


def main(operations=10_000_000):
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.sspt"), Path(folder, "large.sspt")
        # A child inherits its parent's peak memory, so the graphs are made in another process.
        with ProcessPoolExecutor(1) as maker:
            _, (count, messages) = maker.map(save, (small, large), (10_000, operations))
        explain(small)  # Warms the caches.
        result, seconds, usage = explain(large)
    waits = sum(row["count"] for row in result["waits"])
    print(f"{count:,} operations, {messages:,} messages, {waits:,} waits")
    print(
        f"whole process: {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU) and "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB; the targets are {TARGET_S} s and {TARGET_GB} GB"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
