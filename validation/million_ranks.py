"""A halo exchange on a million ranks: time, memory, and the answer against its closed form.

Run: python validation/million_ranks.py [RANKS]   (a power of 4, at least 16)
"""

import json
import math
import resource
import subprocess
import sys
import time

ITERATIONS, MOST_SECONDS, MOST_BYTES = 2, 120, 8e9
# The model's defaults and the nominal network, in seconds and bytes.
WORK, FACE, LATENCY, BANDWIDTH = 1e-3, 8192, 1e-6, 10e9


def closed_form(ranks):
    """Four faces share a rank's link; the allreduce doubles its reach at each step."""
    exchange = LATENCY + 4 * FACE / BANDWIDTH
    allreduce = math.log2(ranks) * (LATENCY + 8 / BANDWIDTH)
    return ITERATIONS * (WORK + exchange + allreduce)


def predict(ranks):
    run = f"model:halo,ranks={ranks},iterations={ITERATIONS}"
    command = [sys.executable, "-m", "simspt", "predict", run, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(ranks=2**20):
    predict(16)  # Compile the kernels first.
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    predicted, expected = predict(ranks)["predicted_s"], closed_form(ranks)
    seconds, usage = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu, peak = sum(usage[:2]) - sum(before[:2]), usage.ru_maxrss * 1024
    print(f"{ranks:,} ranks: {seconds:.0f} s ({cpu:.0f} s of CPU) and {peak / 1e9:.1f} GB")
    print(f"predicted {predicted * 1e3:.6f} ms, closed form {expected * 1e3:.6f} ms")
    return seconds > MOST_SECONDS or peak > MOST_BYTES or abs(predicted - expected) > 1e-9


if __name__ == "__main__":
    sys.exit(int(main(*map(int, sys.argv[1:]))))
