"""Loops that poll until `produce` is over, and others that only look so. Then `consume` runs."""

import queue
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


def get_until_flag():
    messages = queue.Queue()
    started(produce, finish, tidy)
    while not done:
        with suppress(queue.Empty):
            print(messages.get(timeout=NAP))


def is_set():
    over = threading.Event()
    started(produce, over.set, tidy)
    while not over.is_set():
        time.sleep(NAP)


def join():
    thread = started(produce)
    while thread.is_alive():
        thread.join(NAP)


def future():
    pool = futures.ThreadPoolExecutor(2)
    pending = [pool.submit(produce), pool.submit(tidy)]
    while not all(each.done() for each in pending):
        time.sleep(NAP)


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


globals()[sys.argv[1]]()
consume()
