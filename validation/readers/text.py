"""GOAL and Paraver files of any size."""

from pathlib import Path

RANKS = 64
# Extrae's default configuration reads eight hardware counters at every event.
COUNTERS = "".join(f":{42000050 + n}:{1234567 >> n}" for n in range(8))


def write_goal(path: Path, megabytes: float) -> None:
    """A ring exchange, in the layout of Schedgen."""
    steps = max(round(megabytes * 1e6 / RANKS / 190), 1)
    block = "l0: calc 0\n" + "".join(
        f"l{n + 1}: send 8192b to RIGHT tag 7\nl{n + 1} requires l{n}\n"
        f"l{n + 2}: recv 8192b from LEFT tag 7\nl{n + 2} requires l{n}\n"
        f"l{n + 3}: calc {100000 + n}\nl{n + 3} requires l{n + 1}\nl{n + 3} requires l{n + 2}\n"
        for n in range(0, 3 * steps, 3)
    )
    with path.open("w") as file:
        file.write(f"num_ranks {RANKS}\n")
        for rank in range(RANKS):
            own = block.replace("RIGHT", str((rank + 1) % RANKS))
            file.write(f"rank {rank} {{\n{own.replace('LEFT', str((rank - 1) % RANKS))}}}\n")


def write_paraver(path: Path, megabytes: float, counters: str = COUNTERS) -> None:
    """A ring exchange and an allreduce, in the layout of Extrae."""
    lines = (
        "1:{me}:@0:@1:1",
        "1:{me}:@1:@2:16",
        "2:{me}:@1:50000001:41{counters}:70000001:3:80000001:7",
        "3:{me}:@1:@1:{right}:@1:@2:8192:7",
        "1:{me}:@2:@3:1",
        "2:{me}:@2:50000001:0{counters}",
        "1:{me}:@3:@4:13",
        "2:{me}:@3:50000002:10:50100001:8:50100002:8:50100004:1{counters}:70000001:4:80000001:9",
        "2:{me}:@4:50000002:0{counters}",
    )
    who = [f"{task}:1:{task}:1" for task in range(1, RANKS + 1)]
    step = "".join(
        line.format(me=who[rank], right=who[(rank + 1) % RANKS], counters=counters) + "\n"
        for line in lines
        for rank in range(RANKS)
    )
    steps = max(round(megabytes * 1e6 / (len(step) + 8 * step.count("@"))), 1)
    with path.open("w") as file:
        tasks = ",".join(["1:1"] * RANKS)
        file.write(
            f"#Paraver (01/01/2025 at 00:00):{steps * 10**7}_ns:1({RANKS}):1:{RANKS}({tasks}),0\n"
        )
        for number in range(steps):
            text = step
            for moment in range(5):
                text = text.replace(f"@{moment}", str(number * 10**7 + moment * 2_500_000))
            file.write(text)
