import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import simspt

PROGRAMS = Path(__file__).parents[2] / "validation" / "common" / "programs"


def gather(*lengths, tags=None, written=None):
    """Rank 0 takes one wildcard message from each worker, after that worker's time in ms."""
    builder = simspt.GraphBuilder(len(lengths) + 1)
    tags = tags or [0] * len(lengths)
    for worker in written or range(len(lengths)):
        builder.compute(worker + 1, f"{lengths[worker]}ms", name="task")
        builder.send(worker + 1, 0, tag=tags[worker])
    for tag in tags:
        builder.recv(0, None, tag, name="collect")
    return builder


def two_threads(first, second, shared=False):
    builder = simspt.GraphBuilder(1)
    for thread, length in ((builder.thread(0), first), (builder.thread(0), second)):
        builder.compute(thread, f"{length}ms")
        with builder.lock(thread, "table", shared=shared):
            builder.compute(thread, "1ms")
    return builder.build()


def test_a_close_race_is_unstable_and_named():
    result = simspt.stability(gather(10, 10.001, 50).build())
    assert not result.stable
    assert list(result.unstable_sites.name) == ["collect"]
    # Two of three receives swap partners, in one of each mirrored pair of perturbations.
    assert result.distance == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    "builder", [gather(10, 20, 40), gather(10, 10, tags=[1, 2]), gather(20, 10)]
)
def test_wildcards_without_a_race_are_stable(builder):
    result = simspt.stability(builder.build())
    assert (result.stable, result.distance, len(result.unstable_sites)) == (True, 0, 0)


def test_more_jitter_finds_a_wider_race():
    assert not simspt.stability(gather(10, 14).build(), jitter="90%").stable


def test_a_race_is_found_where_replies_forbid_a_free_order():
    builder = simspt.GraphBuilder(3)
    for _ in range(3):
        for worker in (1, 2):
            builder.compute(worker, f"{10 + worker / 100}ms", name="task")
            builder.send(worker, 0)
            builder.recv(0, None, name="collect")
            builder.send(0, worker, tag=1)
            builder.recv(worker, 0, tag=1)
    for order in ("auto", "recorded"):
        assert list(simspt.stability(builder.build(), order=order).unstable_sites.name) == [
            "collect"
        ]


@pytest.mark.parametrize("replies", [True, False])
def test_waitany_is_a_race_only_if_it_steers_a_send(replies):
    builder = simspt.GraphBuilder(3)
    requests = [builder.irecv(0, worker) for worker in (1, 2)]
    for worker, request in enumerate(requests, start=1):
        builder.compute(worker, f"{10 + worker / 1000}ms")
        builder.send(worker, 0)
        builder.wait(0, request, name="pick")
        if replies:
            builder.send(0, worker)
            builder.recv(worker, 0)
    run = builder.build()
    sites = [replace(s, call="MPI_Waitany") if s.name == "pick" else s for s in run.sites]
    found = simspt.stability(replace(run, sites=tuple(sites))).unstable_sites
    assert list(found.name) == ["pick"] * replies


def test_a_waitany_is_reordered_and_else_says_what_is_missed():
    builder = simspt.GraphBuilder(3)
    requests = [builder.irecv(0, worker) for worker in (1, 2)]
    for worker, request in enumerate(requests, start=1):
        builder.compute(worker, f"{20 + 10 * worker}ms", name=f"make{worker}")
        builder.send(worker, 0)
        builder.wait(0, request, name="pick")
        builder.compute(0, "8ms")
    run = builder.build()
    sites = [replace(s, call="MPI_Waitany") if s.name == "pick" else s for s in run.sites]
    run = replace(run, sites=tuple(sites))

    free, kept = (
        simspt.predict(run, speedup={"make2": "50%"}, order=o) for o in ("auto", "recorded")
    )
    assert [free.predicted_s, kept.predicted_s] == pytest.approx([0.038, 0.046], abs=1e-5)
    assert not any("recorded order" in text for text in free.warnings)
    assert any("about 8 ms faster" in text for text in kept.warnings)


def test_lock_grants():
    assert list(simspt.stability(two_threads(10, 10.01)).unstable_sites.name) == ["table"]
    assert simspt.stability(two_threads(10, 20)).stable
    assert simspt.stability(two_threads(10, 10.01, shared=True)).stable


def test_recordings_are_compared_receive_by_receive():
    first, swapped = gather(1, 1, 1, 1).build(), gather(1, 1, 1, 1, written=[0, 1, 3, 2]).build()
    assert simspt.stability(first, gather(9, 5, 2, 1).build()).stable
    assert simspt.stability(first, swapped).distance == 0.5
    assert simspt.stability(replace(first, repeats=(first, swapped))).distance == pytest.approx(
        1 / 3
    )


def test_a_receive_that_one_recording_lacks_has_changed():
    longer = gather(1, 1, 1)
    longer.send(1, 0)
    longer.recv(0, 1, name="extra")
    result = simspt.stability([gather(1, 1, 1).build(), longer.build()])
    assert (result.distance, list(result.unstable_sites.name)) == (0.25, ["extra"])


@pytest.mark.parametrize("command", [simspt.predict, simspt.screen])
def test_results_on_an_unstable_order_carry_a_warning(command):
    def warns(builder, **what_if):
        return any("unstable" in text for text in command(builder.build(), **what_if).warnings)

    assert warns(gather(10, 10.001))
    assert not warns(gather(10, 20))
    assert warns(gather(10, 20), speedup={"task@2": "80%"})


def test_the_command(cli, tmp_path):
    gather(10, 10.001).build().save(race := tmp_path / "race.sspt")
    gather(1, 2, 3).build().save(wider := tmp_path / "wider.sspt")
    assert cli("stability", race, "--json").json["unstable_sites"][0]["name"] == "collect"
    assert "Unstable (distance 0.5)" in cli("stability", race).out
    assert "Stable" in cli("stability", race, race).out
    for arguments, message in (((wider,), "Run 2 has 4 ranks"), (("--jitter", "0%"), "--jitter")):
        outcome = cli("stability", race, *arguments)
        assert (outcome.status, message in outcome.err) == (2, True)


@pytest.mark.parametrize(("program", "stable"), [("halo", True), ("master_worker", False)])
def test_real_recordings(cli, need, tmp_path, program, stable):
    binary, runs = tmp_path / program, [tmp_path / "one.sspt", tmp_path / "two.sspt"]
    subprocess.run([need("mpicc"), "-O2", PROGRAMS / f"{program}.c", "-o", binary], check=True)
    launch = [need("mpirun"), "-np", 4, "--oversubscribe", binary, "work=sleep"]
    for run, length in zip(runs, (2400, 100), strict=True):
        assert cli("record", "-o", run, "--", *launch, f"solve={length}").status == 0
    assert cli("stability", runs[0], "--json").json["stable"] is stable
    assert cli("stability", *runs, "--json").json["stable"] is stable
