"""Python's pools, locks and global lock. It needs no simspt."""

import queue
import sys
import threading
import time
import traceback
from concurrent import futures
from contextlib import suppress
from multiprocessing.pool import ThreadPool


def long():
    time.sleep(0.15)


def short():
    time.sleep(0.004)


JOBS = [long] + [short] * 12


def call(job):
    job()


def mapped():
    with futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(call, JOBS))


def awaited(wait):
    """Most results are ready, and only what follows them shows that they were needed."""
    pool = futures.ThreadPoolExecutor(2)
    wait([pool.submit(job) for job in JOBS])
    afterwards()


def afterwards():
    time.sleep(0.004)


def thread_pool():
    with ThreadPool(2) as pool:
        pool.map(call, JOBS, 1)


def daemons():
    jobs = queue.Queue(3)

    def serve():
        while True:
            jobs.get()()
            jobs.task_done()

    for _ in range(2):
        threading.Thread(target=serve, daemon=True).start()
    for job in JOBS:
        jobs.put(job)
    jobs.join()
    afterwards()


def polling():
    jobs, stop = queue.Queue(), threading.Event()

    def serve():
        while not stop.is_set():
            with suppress(queue.Empty):
                jobs.get(timeout=0.01)()
                jobs.task_done()

    def submit():
        for job in JOBS:
            jobs.put(job)
        jobs.join()
        stop.set()

    side_by_side(serve, serve, submit)


def side_by_side(*routines):
    threads = [threading.Thread(target=routine) for routine in routines]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def own_queues():
    queues = [queue.SimpleQueue(), queue.SimpleQueue()]
    for own, jobs in zip(queues, (JOBS[:1], JOBS[1:])):  # noqa: B905
        for job in (*jobs, None):
            own.put(job)
    side_by_side(*(lambda own=own: [job() for job in iter(own.get, None)] for own in queues))


def first():
    total = 0
    for number in range(600_000):
        total += number


def second():
    total = 0
    for number in range(600_000):
        total += number


def in_turn(lock):
    def run(offset):
        time.sleep(offset)
        for _ in range(4):
            with lock:
                short()
            time.sleep(0.02)

    side_by_side(lambda: run(0), lambda: run(0.012))


def handed_over(give, take):
    """The second thread finds that the first is done, and so never waits."""
    side_by_side(lambda: (short(), give()), lambda: (time.sleep(0.03), take(), afterwards()))


def hand_over_in_every_way():
    for made, give, take in (
        (threading.Event(), "set", "wait"),
        (threading.Semaphore(0), "release", "acquire"),
        (threading.Barrier(2), "wait", "wait"),
    ):
        handed_over(getattr(made, give), getattr(made, take))


def limited(room):
    """The first job comes to the semaphore last."""
    semaphore = threading.Semaphore(room)

    def job(number):
        time.sleep(0.03 * (number == 0))
        with semaphore:
            short()

    with futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(12)))


def needing(relay):
    """The first job waits for the second, in a relay through the main thread."""
    asked, answered = threading.Event(), threading.Event()
    with futures.ThreadPoolExecutor(2) as pool:
        pool.submit(lambda: (answered.wait(), long()))
        pool.submit(lambda: (short(), (asked if relay else answered).set(), long()))
        if relay:
            asked.wait()
            answered.set()
    with ThreadPool(2) as pool:
        pool.map(call, [long, long], 1)


def looks():
    import inspect

    def fail():
        raise ValueError("as it should")

    with futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(fail)
        future.add_done_callback(lambda done: done.exception())
        for attempt in (future.result, queue.Queue().get_nowait, threading.RLock().release):
            try:
                attempt()
            except Exception:
                traceback.print_exc(file=sys.stdout)
    for method in (queue.Queue.get, queue.Queue().put, futures.Future.result):
        print(method.__qualname__, inspect.signature(method), inspect.isfunction(method))
    print(sorted(name for name in sys.modules if not name.startswith("__")))


WAYS = {
    "map": mapped,
    "result": lambda: awaited(lambda each: [future.result() for future in each]),
    "wait": lambda: awaited(futures.wait),
    "as_completed": lambda: awaited(lambda each: list(futures.as_completed(each))),
    "ThreadPool": thread_pool,
    "daemons": daemons,
    "polling": polling,
    "own_queues": own_queues,
    "computing": lambda: side_by_side(first, second),
    "sleeping": lambda: side_by_side(first, long),
    "Lock": lambda: in_turn(threading.Lock()),
    "RLock": lambda: in_turn(threading.RLock()),
    "signals": hand_over_in_every_way,
    "room for 1": lambda: limited(1),
    "room for 2": lambda: limited(2),
    "needing": lambda: needing(relay=False),
    "relay": lambda: needing(relay=True),
    "serial": first,
    "looks": looks,
}
for way in sys.argv[1:]:
    WAYS[way]()
