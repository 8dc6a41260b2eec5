"""Two hosts made of network namespaces. The far one has its own name, clock and private folder."""

import os
import subprocess

import numpy as np
import pytest

import simspt

AGENT = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec env -i PATH="$PATH" HOME="$HOME" ip netns exec {far} unshare --uts --time --monotonic 86400 \\
    sh -c "hostname far; mount --bind {private}-far {private}; $*"
"""


@pytest.fixture(scope="module")
def cluster(need, tmp_path_factory):
    """The launcher, and a folder that the hosts do not share."""
    near, far = (f"simspt-{name}-{os.getpid()}" for name in ("near", "far"))
    if subprocess.run([need("ip"), "netns", "add", near], capture_output=True).returncode:
        pytest.skip("network namespaces need root")
    steps = [f"netns add {far}", f"link add wire netns {near} type veth peer name wire netns {far}"]
    for number, host in enumerate((near, far), 1):
        steps += [f"-n {host} addr add 10.77.0.{number}/24 dev wire"]
        steps += [f"-n {host} link set {link} up" for link in ("wire", "lo")]
    private, agent = tmp_path_factory.mktemp("private"), tmp_path_factory.mktemp("bin") / "agent"
    private.with_name(f"{private.name}-far").mkdir()
    agent.write_text(AGENT.format(far=far, private=private))
    agent.chmod(0o755)
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        options = f"--mca plm_rsh_agent {agent} -x HOME -np 2 -H 10.77.0.1,10.77.0.2 --bind-to none"
        yield ["ip", "netns", "exec", near, need("mpirun.openmpi"), *options.split()], private
    finally:
        for host in (near, far):
            subprocess.run(["ip", "netns", "delete", host], check=False)


@pytest.fixture
def ring(compiled):
    return compiled("ring.c", compiler="mpicc.openmpi")


def assert_is_one_run_on_one_clock(run):
    assert (sorted(run.threads.node), len(run.sends), run.unmatched) == ([0, 1], 10, 0)
    flight = run.ops.end[run.receives.done] - run.ops.start[run.sends.post[run.receives.send]]
    assert (flight >= 0).all()
    assert run.span_ns < 60e9


def test_a_shared_file_system(cluster, recorded, ring):
    assert_is_one_run_on_one_clock(recorded(*cluster[0], ring))


def test_a_launch_that_preloads_a_tool_on_each_host(cluster, recorded, compiled, ring, capfd):
    tool = compiled("library.c", "-DTOOL", "-shared", "-fPIC", compiler="mpicc.openmpi")
    assert_is_one_run_on_one_clock(recorded(*cluster[0], "-x", f"LD_PRELOAD={tool}", ring))
    assert capfd.readouterr().out.count("the tool saw 5") == 2


def test_no_shared_file_system(cluster, recorded, ring):
    launcher, private = cluster
    assert_is_one_run_on_one_clock(recorded(*launcher, ring, local_folder=private))
    assert not list(private.iterdir())
    with pytest.raises(simspt.SimsptError, match=r"left no records \(1\).*--local-folder"):
        simspt.record([*launcher, ring], private / "run.sspt")


def test_a_batch_script_and_calendars_that_disagree(cluster, cli, ring, tmp_path):
    parts, output = tmp_path / "parts", tmp_path / "run.sspt"
    exports = cli("record", "--prepare", parts, "--param", "n=5", "--", ring).out
    subprocess.run(["sh", "-c", f'{exports}\nexec "$@"', "sh", *cluster[0], ring], check=True)
    true = simspt.load(parts)
    for log in parts.glob("far-*.log"):
        facts = [line.split("\t") for line in log.read_text().splitlines()]
        facts[1][3] = str(int(facts[1][3]) + 3 * 10**9)
        log.write_text("".join("\t".join(fact) + "\n" for fact in facts))
    summary = cli("record", "--merge", parts, "-o", output, "--json").json
    assert summary["provenance"]["parameters"] == {"n": 5}
    assert "Corrected the clocks" in summary["repairs"][0]
    run = simspt.load(output)
    assert_is_one_run_on_one_clock(run)
    # The error of an offset is at most the quickest round trip.
    flight = true.ops.end[true.receives.done] - true.ops.start[true.sends.post[true.receives.send]]
    round_trip = sum(flight[true.receives.source == rank].min() for rank in (0, 1))
    assert np.ptp(run.ops.start - true.ops.start) <= round_trip
