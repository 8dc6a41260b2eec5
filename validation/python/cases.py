"""Usage: cases.py CASE KIND WORKERS SHARE, of its work that `changed` does. Prints seconds."""

import hashlib
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

case, kind, workers, share = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
ITEMS = range(20)


def changed(ms):
    """Each function does its own work, as samples name only the innermost."""
    ms *= share
    if kind == "sleep":
        naps = max(int(share), 1)  # A slowdown also multiplies the time by which a sleep overruns.
        for _ in range(naps):
            time.sleep(ms / naps / 1e3)
    elif kind == "hashlib":
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", int(ms * 3500))
    else:
        for number in range(int(ms * 25_000)):
            ms += number


def unchanged(ms):
    if kind == "sleep":
        time.sleep(ms / 1e3)
    elif kind == "hashlib":
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", int(ms * 3500))
    else:
        for number in range(int(ms * 25_000)):
            ms += number


def job(item):
    return changed(250) if item == 1 else unchanged(12)


def executor():
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(job, ITEMS))


def thread_pool():
    with ThreadPool(workers) as pool:
        pool.map(job, ITEMS, 1)


def daemons():
    jobs = queue.Queue(4)

    def serve():
        while True:
            job(jobs.get())
            jobs.task_done()

    for _ in range(workers):
        threading.Thread(target=serve, daemon=True).start()
    for item in ITEMS:
        jobs.put(item)
    jobs.join()


def beside(other, own):
    thread = threading.Thread(target=other)
    thread.start()
    own()
    thread.join()


def two_threads():
    beside(lambda: changed(150), lambda: unchanged(150))


def naps():
    """Each nap ends in a wait of a whole switch interval, for as long as the other computes."""
    beside(lambda: changed(250), lambda: [time.sleep(0.004) for _ in range(70)])


def lock():
    """As recorded, the threads never meet."""
    mutex = threading.Lock()

    def run(offset):
        time.sleep(offset)
        for _ in range(10):
            with mutex:
                changed(2)
            time.sleep(0.02)

    beside(lambda: run(0.011), lambda: run(0))


began = time.perf_counter()
globals()[case]()
print(time.perf_counter() - began)
