"""One long job and many short ones in a pool of two. LEFT=0.25 makes it four times as fast."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor


def long_job(turns: int) -> int:
    value = 1
    for _ in range(turns):
        value = value * 48271 % 2147483647
    return value


def short_job(turns: int) -> int:
    value = 2
    for _ in range(turns):
        value = value * 16807 % 2147483647
    return value


def job(item: tuple[bool, int]) -> int:
    return (long_job if item[0] else short_job)(item[1])


if __name__ == "__main__":
    kind, method, turns = sys.argv[1], sys.argv[2], int(sys.argv[3])
    items = [(True, int(turns * float(os.environ.get("LEFT", "1"))))] + [(False, turns // 30)] * 30
    context = multiprocessing.get_context(method)
    if kind == "Pool":
        with context.Pool(2) as pool:
            print(sum(pool.map(job, items, 1)))
    else:
        with ProcessPoolExecutor(2, context) as executor:
            print(sum(executor.map(job, items)))
