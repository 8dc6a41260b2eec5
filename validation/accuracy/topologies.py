"""Bandwidth-bound traffic on a switch, a fat tree and a torus: simspt beside Debian's SimGrid.

    python -m validation.accuracy topologies

Both get the same platform and collective algorithms, and SimGrid's correction factors are 1.
"""

import random
import re
import subprocess
import tempfile
from pathlib import Path

import simspt

RANKS, MB = 16, 1_000_000
# SimGrid gives each link 1 us, and its torus has no link between a node and its router.
PLATFORMS = {
    "switch": ("", {"latency": "2us"}),
    "fat tree 4x4, 2:1": (
        'topology="FAT_TREE" topo_parameters="2;4,4;1,2;1,1"',
        {
            "latency": "2us",
            "topology": {
                "kind": "fat-tree",
                "shape": "4x4",
                "oversubscription": 2,
                "routing": "static",
                "hop_latency": "1us",
            },
        },
    ),
    "torus 4x4": (
        'topology="TORUS" topo_parameters="4,4"',
        {
            "latency": "1us",
            "links": "unlimited",
            "topology": {"kind": "torus", "shape": "4x4", "hop_latency": "1us"},
        },
    ),
}
_XML = """<?xml version="1.0"?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1">
  <cluster id="cluster" prefix="node" suffix="" radical="0-{last}" speed="1Gf" bw="1GBps" lat="1us"
           sharing_policy="SPLITDUPLEX" loopback_bw="1000TBps" loopback_lat="0us" {topology}/>
</platform>
"""
_PLAIN_MODEL = (
    "network/model:CM02 network/bandwidth-factor:1 network/latency-factor:1 network/weight-S:0 "
    "network/TCP-gamma:0 network/crosstraffic:0 smpi/simulate-computation:no smpi/wtime:0"
)
# The kind and its bytes, then the algorithm's name in simspt and in SimGrid.
COLLECTIVES = {
    "ring allreduce": ("allreduce", 8 * MB, "ring", "lr"),
    "recursive-doubling allreduce": ("allreduce", 2 * MB, "recursive-doubling", "rdb"),
    "pairwise all-to-all": ("alltoall", MB // 4, "pairwise", "ring"),
    "binomial broadcast": ("bcast", 4 * MB, "binomial", "binomial_tree"),
}


def message_patterns() -> dict[str, list[tuple[int, int, int]]]:
    chance = random.Random(1)
    return {
        "15 to one": [(rank, 0, MB) for rank in range(1, RANKS)],
        "shift by 5": [(rank, (rank + 5) % RANKS, 2 * MB) for rank in range(RANKS)],
        "48 random messages": [
            (*chance.sample(range(RANKS), 2), chance.randrange(MB // 4, 4 * MB)) for _ in range(48)
        ],
    }


def study(quick: bool = False) -> dict:
    patterns = ["48 random messages"] if quick else [*message_patterns(), *COLLECTIVES]
    with tempfile.TemporaryDirectory() as name:
        scratch, source = Path(name), Path(__file__).parent / "programs" / "traffic.c"
        subprocess.run(["smpicc", "-O2", source, "-o", "traffic"], check=True, cwd=scratch)
        cases = [
            {
                "platform": platform,
                "pattern": pattern,
                "simspt_s": _simspt_time(platform, pattern),
                "simgrid_s": _simgrid_time(platform, pattern, scratch),
            }
            for platform in PLATFORMS
            for pattern in patterns
        ]
    return {"cases": cases}


def _simspt_time(platform: str, pattern: str) -> float:
    builder, algorithms = simspt.GraphBuilder(RANKS), {}
    if pattern in COLLECTIVES:
        kind, size, algorithms[kind], _ = COLLECTIVES[pattern]
        builder.collective(kind, size=size, root=0 if kind == "bcast" else None)
    else:
        requests = [[] for _ in range(RANKS)]
        for source, dest, size in message_patterns()[pattern]:
            requests[dest].append(builder.irecv(dest, source))
            requests[source].append(builder.isend(source, dest, size))
        for rank, pending in enumerate(requests):
            builder.wait(rank, *pending)
    machine = simspt.Machine(
        bandwidth="1GB/s", eager_limit="64KiB", collectives=algorithms, **PLATFORMS[platform][1]
    )
    return simspt.predict(builder.build(), simspt.Scenario(machine=machine)).predicted_s


def _simgrid_time(platform: str, pattern: str, scratch: Path) -> float:
    settings = _PLAIN_MODEL.split()
    if pattern in COLLECTIVES:
        kind, size, _, algorithm = COLLECTIVES[pattern]
        arguments = [kind, size]
        settings.append(f"smpi/{kind}:{algorithm}")
    else:
        arguments = ["messages", *(word for row in message_patterns()[pattern] for word in row)]
    topology = PLATFORMS[platform][0]
    (scratch / "platform.xml").write_text(_XML.format(last=RANKS - 1, topology=topology))
    (scratch / "hosts").write_text("".join(f"node{rank}\n" for rank in range(RANKS)))
    command = ["smpirun", "-np", RANKS, "-platform", "platform.xml", "-hostfile", "hosts"]
    command += [*(f"--cfg={setting}" for setting in settings), "./traffic", *arguments]
    done = subprocess.run(map(str, command), cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return max(map(float, re.findall(r"finished (\S+)", done.stdout)))


def gap(case: dict) -> float:
    return case["simspt_s"] / case["simgrid_s"] - 1


def markdown(results: dict) -> str:
    cases = results["cases"]
    gaps = [abs(gap(case)) for case in cases]
    rows = (
        f"| {c['platform']} | {c['pattern']} | {c['simspt_s'] * 1e3:.2f} "
        f"| {c['simgrid_s'] * 1e3:.2f} | {gap(c):+.1%} |"
        for c in cases
    )
    return "\n".join(
        [
            f"{sum(each <= 0.1 for each in gaps)} of {len(cases)} cases on {RANKS} nodes are "
            f"within 10% of SimGrid; the largest gap is {max(gaps):.1%}.",
            "",
            "| Platform | Traffic | simspt (ms) | SimGrid (ms) | Gap |",
            "|---|---|--:|--:|--:|",
            *rows,
        ]
    )


def met(results: dict) -> bool:
    return all(abs(gap(case)) <= 0.1 for case in results["cases"])
