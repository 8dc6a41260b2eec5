"""A public Score-P trace of partdiff on one node, used to predict its twin on four nodes.

python -m validation.accuracy.partdiff
"""

from pathlib import Path

import numpy as np

import simspt
from simspt.graph.window import trim
from validation.accuracy.tables import table

TRACES = Path(__file__).parents[3] / "shared/data/traces/otf2"
# The traces do not name their network, so the whole range of Ethernet is tried.
NETWORKS = ("ethernet-100g", "ethernet-10g", "ethernet-1g")


def study(quick: bool = False) -> dict:
    one, four = (simspt.load(TRACES / f"partdiff-4x1-{name}") for name in ("1node", "4nodes"))
    spread = {"ranks_per_node": "1"}
    return {
        "one_node_s": measured_s(one),
        "four_nodes_s": measured_s(four),
        "predicted_s": {
            network: simspt.predict(one, machine=network, set=spread).predicted_s
            for network in NETWORKS
        },
        "work_s": [busiest_work_s(graph) for graph in (one, four)],
        "network_s": [measured_s(graph) - ideal_s(graph) for graph in (one, four)],
    }


def measured_s(graph) -> float:
    window = trim(graph, "mpi")
    return float(window.ops.end.max() - window.work_start.min()) / 1e9


def ideal_s(graph) -> float:
    return simspt.predict(graph, machine="ideal").predicted_s


def busiest_work_s(graph) -> float:
    window = trim(graph, "mpi")
    return float(np.bincount(window.op_rank, window.ops.work).max()) / 1e9


def markdown(results: dict) -> str:
    one, four = results["one_node_s"], results["four_nodes_s"]
    rows = [
        (
            f"`{network}`",
            f"{time:.3f}",
            f"{time / four - 1:+.1%}",
            f"{time - one:+.3f}",
            f"{(time - one) / (four - one):.0%}",
        )
        for network, time in results["predicted_s"].items()
    ]
    headers = (
        "Target network",
        "Predicted (s)",
        "Error",
        "Predicted change (s)",
        "Share of the real change",
    )
    (work_one, work_four), (network_one, network_four) = results["work_s"], results["network_s"]
    return (
        f"partdiff on 4 ranks took {one:.3f} s on one node and {four:.3f} s on four, a change of "
        f"{four - one:+.3f} s. Each was run once, and traced with Score-P by the authors of "
        "[parcio/motiv](https://github.com/parcio/motiv). The traces do not name the network, so "
        "the one-node trace is replayed on three, with `--set ranks_per_node=1`.\n\n"
        f"{table(headers, rows, '<>>>>')}\n\n"
        f"The busiest rank computed for {work_one:.3f} s in the first run and {work_four:.3f} s in "
        f"the second ({work_four - work_one:+.3f} s), which no network model can predict. "
        f"A free network would save {network_one:.3f} s of the first run and {network_four:.3f} s "
        "of the second."
    )


if __name__ == "__main__":
    print(markdown(study()))
