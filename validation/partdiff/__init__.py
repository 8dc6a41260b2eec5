"""A public Score-P trace of partdiff on one node, used to predict its twin on four nodes."""

import simspt
from validation.common.study import Figures, Row, Setup, public_traces

PAGE = "accuracy.md"
# The traces do not name their network, so the whole range of Ethernet is tried.
NETWORKS = ("ethernet-100g", "ethernet-10g", "ethernet-1g")


def measure(setup: Setup) -> Figures:
    folder = public_traces() / "otf2"
    one, four = (simspt.load(folder / f"partdiff-4x1-{name}") for name in ("1node", "4nodes"))
    predicted = {
        network: simspt.predict(one, machine=network, set={"ranks_per_node": "1"}).predicted_s
        for network in NETWORKS
    }
    return {"one_node": _times(one), "four_nodes": _times(four), "predicted_s": predicted}


def _times(run) -> Figures:
    ideal = simspt.predict(run, machine="ideal")
    # Communication efficiency is the busiest rank's computation over the run time.
    busiest = simspt.explain(run).efficiency["communication"]
    return {
        "run_s": ideal.baseline_s,
        "work_s": busiest * ideal.baseline_s,
        "network_s": ideal.baseline_s - ideal.predicted_s,
    }


def rows(figures: Figures) -> list[Row]:
    one, four = figures["one_node"], figures["four_nodes"]
    added = {key: four[key] - one[key] for key in one}
    predicted = (seconds - one["run_s"] for seconds in figures["predicted_s"].values())
    return [
        Row("Real effect", f"{added['run_s']:+.2f} s, on {one['run_s']:.1f} s"),
        Row(
            "Its parts",
            f"computation {added['work_s']:+.2f} s, network {added['network_s']:+.2f} s",
        ),
        Row("Predicted effect", f"{max(predicted):+.2f} s at most"),
    ]
