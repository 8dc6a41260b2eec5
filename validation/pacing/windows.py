"""Threads that take results as they come, and ones that do not. Usage: windows.py WAY SHARE."""

import asyncio
import concurrent.futures as futures
import hashlib
import multiprocessing.pool
import os
import queue
import sys
import threading
import time
from collections import deque

SHARE, HASHES = float(sys.argv[2]), "SLEEPS" not in os.environ
BLOCK = bytes(400_000)  # It takes about a millisecond to hash.
JOBS = range(9)


def changed(ms):
    digest = hashlib.sha3_256()
    for _ in range(int(ms * SHARE) * HASHES):
        digest.update(BLOCK)
    time.sleep(ms * SHARE / 1e3 * (not HASHES))


def other(ms):
    digest = hashlib.sha3_256()
    for _ in range(ms * HASHES):
        digest.update(BLOCK)
    time.sleep(ms / 1e3 * (not HASHES))


def job(number):
    """The first lasts longer than all others together."""
    changed(240) if number == 0 else other(18 + number * 5 % 7)
    return number


def short_job(number):
    changed(200) if number == 0 else other(8)
    return number


def handle(number):
    other(100 if number == 0 else 8)


def first_completed(executor=futures.ThreadPoolExecutor):
    with executor(2) as pool:
        pending = set()
        for number in JOBS:
            if len(pending) == 2:
                done, pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED)
                [each.result() for each in done]
            pending.add(pool.submit(job, number))


def first_completed_processes():
    first_completed(futures.ProcessPoolExecutor)


def oldest_first():
    with futures.ThreadPoolExecutor(2) as pool:
        pending = deque()
        for number in JOBS:
            if len(pending) == 2:
                pending.popleft().result()
            pending.append(pool.submit(job, number))


def batches():
    with futures.ThreadPoolExecutor(2) as pool:
        for first in JOBS[::2]:
            futures.wait([pool.submit(job, number) for number in JOBS[first : first + 2]])


def semaphore():
    room = threading.BoundedSemaphore(2)
    with futures.ThreadPoolExecutor(8) as pool:
        for number in JOBS:
            room.acquire()
            pool.submit(job, number).add_done_callback(lambda _: room.release())


def thread_each():
    room, threads = threading.Semaphore(2), []
    for number in JOBS:
        room.acquire()
        threads.append(threading.Thread(target=lambda n=number: (job(n), room.release())))
        threads[-1].start()
    for thread in threads:
        thread.join()


async def _limited(run):
    room = asyncio.Semaphore(2)

    async def one(number):
        async with room:
            await run(number)

    await asyncio.gather(*map(one, JOBS))


async def async_threads():
    await _limited(lambda number: asyncio.to_thread(job, number))


async def async_processes():
    with futures.ProcessPoolExecutor(2) as pool:
        await _limited(lambda n: asyncio.get_running_loop().run_in_executor(pool, job, n))


async def async_children():
    async def run(number):
        ms = 18 + number * 5 % 7 if number else 240 * SHARE
        command = [os.environ["CASES"], "other" if number else "changed", str(ms)]
        child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        await child.communicate()

    await _limited(run)


async def _workers(shares):
    async def work(numbers):
        for number in numbers:
            await asyncio.to_thread(job, number)

    await asyncio.gather(*map(work, shares))


async def async_workers():
    await _workers([iter(JOBS)] * 2)


async def async_chains():
    await _workers([JOBS[:1], JOBS[1:]])


async def async_stages():
    async def first():
        await asyncio.to_thread(changed, 200)
        await asyncio.to_thread(other, 100)

    async def second():
        for _ in range(3):
            await asyncio.to_thread(other, 50)

    await asyncio.gather(first(), second())


async def async_rounds():
    for _ in range(2):
        await asyncio.gather(asyncio.to_thread(changed, 100), asyncio.to_thread(other, 70))


def polling():
    running = []
    with futures.ThreadPoolExecutor(4) as pool:
        for number in JOBS:
            while len(running) == 2:
                time.sleep(0.002)
                running = [each for each in running if not each.done()]
            running.append(pool.submit(job, number))


def as_completed(executor=futures.ThreadPoolExecutor):
    with executor(2) as pool:
        for each in futures.as_completed([pool.submit(short_job, number) for number in JOBS]):
            handle(each.result())


def as_completed_processes():
    as_completed(futures.ProcessPoolExecutor)


def in_order_processes():
    with futures.ProcessPoolExecutor(2) as pool:
        for number in pool.map(short_job, JOBS):
            handle(number)


def imap_unordered(kind=multiprocessing.Pool, method="imap_unordered"):
    with kind(2) as pool:
        for number in getattr(pool, method)(short_job, JOBS):
            handle(number)


def imap_unordered_threads():
    imap_unordered(multiprocessing.pool.ThreadPool)


def imap():
    imap_unordered(method="imap")


def result_queue():
    results = queue.Queue()
    with futures.ThreadPoolExecutor(2) as pool:
        for number in JOBS:
            pool.submit(lambda number=number: results.put(short_job(number)))
        for _ in JOBS:
            handle(results.get())


began = time.perf_counter()
if running := globals()[sys.argv[1]]():
    asyncio.run(running)
print(time.perf_counter() - began)
