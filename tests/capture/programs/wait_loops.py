"""Loops that poll until `produce` is over, and others that only look so. Then `consume` runs."""

import queue
import subprocess
import sys
import threading
import time
from concurrent import futures
from contextlib import suppress

NAP = 0.005
done = False


def produce():
    time.sleep(0.2)


def consume():
    time.sleep(0.1)


def tidy():
    time.sleep(0.08)


def started(*steps):
    thread = threading.Thread(target=lambda: [step() for step in steps])
    thread.start()
    return thread


def finish():
    global done
    done = True


def flag():
    started(produce, finish, tidy)
    while not done:
        time.sleep(NAP)


def deadline():
    started(produce, finish, tidy)
    limit = time.monotonic() + 60
    while True:
        if done or time.monotonic() > limit:
            break
        time.sleep(NAP)


def locked():
    lock, results = threading.Lock(), []

    def report():
        with lock:
            results.append(1)

    started(produce, report, tidy)
    while True:
        with lock:
            if results:
                return
        time.sleep(NAP)


def get():
    results = queue.Queue()
    started(produce, lambda: results.put(1), tidy)
    while True:
        with suppress(queue.Empty):
            return results.get(timeout=NAP)


def get_until_flag():
    messages = queue.Queue()
    started(produce, finish, tidy)
    while not done:
        with suppress(queue.Empty):
            print(messages.get(timeout=NAP))


def empty():
    results = queue.Queue()
    started(produce, lambda: results.put(1), tidy)
    while results.empty():
        time.sleep(NAP)


def event():
    over = threading.Event()
    started(produce, over.set, tidy)
    while not over.wait(NAP):
        pass


def is_set():
    over = threading.Event()
    started(produce, over.set, tidy)
    while not over.is_set():
        time.sleep(NAP)


def join():
    thread = started(produce)
    while thread.is_alive():
        thread.join(NAP)


def all_alive():
    threads = [started(produce), started(tidy)]
    while any(thread.is_alive() for thread in threads):
        time.sleep(NAP)


def child():
    process = subprocess.Popen([sys.executable, "-IS", __file__, "as_child"])
    while process.poll() is None:
        time.sleep(NAP)


def child_in_time():
    subprocess.Popen([sys.executable, "-IS", __file__, "as_child"]).wait(60)


def future():
    pool = futures.ThreadPoolExecutor(2)
    pending = [pool.submit(produce), pool.submit(tidy)]
    while not all(each.done() for each in pending):
        time.sleep(NAP)


def busy():
    started(produce, finish, tidy)
    while not done:
        pass


def step():
    return sum(range(1000))


def stepping():
    started(produce, finish)
    while not done:
        step()


def in_passing():
    pending = futures.ThreadPoolExecutor(1).submit(produce)
    for _ in range(50):
        time.sleep(NAP)
        pending.done()


def counted():
    thread = started(produce)
    [time.sleep(NAP) for _ in range(45)]
    thread.join()


def timed():
    started(produce)
    limit = time.monotonic() + 0.2
    while time.monotonic() < limit:
        time.sleep(NAP)


def drains():
    started(produce)
    items = [NAP] * 39
    while items:
        time.sleep(items.pop())


def compute():
    total = 0
    while not done:
        total += 1


if sys.argv[1] == "as_child":
    produce()
else:
    if sys.argv[2:]:
        threading.Thread(target=compute, daemon=True).start()
    globals()[sys.argv[1]]()
    consume()
