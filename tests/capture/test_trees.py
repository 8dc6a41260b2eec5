"""Serial programs, and trees of processes."""

import numpy as np
import pytest

import simspt


@pytest.fixture(scope="module")
def tree(compiled):
    return compiled("tree.c", "-fno-ipa-icf", compiler="gcc")


def samples_of(graph, name):
    named = [site.name == name for site in graph.sites]
    return graph.samples.count[np.array(named)[graph.samples.site]].sum()


def test_a_serial_program_is_sampled_from_start_to_exit(recorded, tree):
    graph = recorded(tree, "alone", "90", "30")
    assert (len(graph.threads), graph.notes.warnings) == (1, ())
    assert graph.span_ns > 120e6
    assert samples_of(graph, "first") > 1.5 * samples_of(graph, "second") > 0
    assert simspt.screen(graph).factors["name"][0] == "first"
