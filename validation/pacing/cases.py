"""Paced loops, and loops that only look like them. Usage: cases.py WAY SHARE."""

import asyncio
import random
import sys
import threading
import time

TURNS, PERIOD, STEPS_A_MS = 20, 0.015, 20_000
SHARE = float(sys.argv[2])


def changed(ms):
    total = 0
    for step in range(int(ms * SHARE * STEPS_A_MS)):
        total += step * step


def other(ms):
    total = 0
    for step in range(int(ms * STEPS_A_MS)):
        total += step * step


def load(turn):
    return 4 + turn * 7 % 5


def grid(sleep=time.sleep):
    due = time.monotonic()
    for turn in range(TURNS):
        changed(load(turn))
        due += PERIOD
        sleep(max(0, due - time.monotonic()))


def remainder():
    for turn in range(TURNS):
        began = time.time()
        changed(load(turn))
        if (elapsed := time.time() - began) < 1 / 60:
            time.sleep(1 / 60 - elapsed)


def event():
    grid(threading.Event().wait)


def event_in_thread():
    (thread := threading.Thread(target=event)).start()
    other(60)
    thread.join()


def scheduler():
    import sched

    plan = sched.scheduler()
    began = time.monotonic()
    for turn in range(TURNS):
        plan.enterabs(began + turn * PERIOD, 0, changed, (load(turn),))
    plan.run()


def fixed(length=lambda: 0.005):
    times = []
    for turn in range(TURNS):
        began = time.perf_counter()
        changed(load(turn))
        times.append(time.perf_counter() - began)
        time.sleep(length())


def jitter():
    draw = random.Random(1)
    fixed(lambda: draw.uniform(0.002, 0.008))


async def async_grid():
    clock = asyncio.get_running_loop().time
    due = clock()
    for turn in range(TURNS):
        changed(load(turn))
        due += PERIOD
        await asyncio.sleep(due - clock())


async def async_fixed():
    for turn in range(TURNS):
        changed(load(turn))
        await asyncio.sleep(0.005)


async def _computing():
    for turn in range(TURNS):
        changed(load(turn))
        await asyncio.sleep(0)


async def async_beside():
    await asyncio.gather(asyncio.sleep(0.25), _computing())


async def async_expired():
    await asyncio.gather(asyncio.sleep(0.1), _computing())


async def _heartbeat():
    while True:
        await asyncio.sleep(0.01)


async def async_heartbeat():
    beating = asyncio.create_task(_heartbeat())
    await async_fixed()
    beating.cancel()


async def async_heartbeat_thread():
    beating = asyncio.create_task(_heartbeat())
    await asyncio.to_thread(changed, 150)
    beating.cancel()


async def async_polling():
    task = asyncio.create_task(_computing())
    while not task.done():
        await asyncio.sleep(0.004)


began = time.perf_counter()
if running := globals()[sys.argv[1]]():
    asyncio.run(running)
print(time.perf_counter() - began)
