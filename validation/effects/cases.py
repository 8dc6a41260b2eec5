"""The programs of the study and what is done to each. No case is ever dropped for missing."""

from dataclasses import dataclass
from typing import Literal

from validation.common import building

_SHARED_MEMORY = ("--mca", "pml", "ob1", "--mca", "btl", "self,vader")


@dataclass(frozen=True)
class Case:
    kind: Literal["delay", "slowdown", "speedup"]
    site: str
    amount: str
    argument: str = ""  # What makes the program really do less work.


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    cases: tuple[Case, ...]
    ranks: int = 2  # 0 for a program without MPI.
    arguments: str = ""
    rounds: int = 6

    def built(self) -> list[str]:
        """The command that launches it."""
        process = building.executable(building.PROGRAMS / self.source, mpi=bool(self.ranks))
        crowded = ["--oversubscribe"] if self.ranks > 2 else []
        launcher = ["mpirun", "-np", str(self.ranks), *crowded, *_SHARED_MEMORY]
        return [*(launcher if self.ranks else ()), *process, *self.arguments.split()]


def delay(site: str, time: str) -> Case:
    return Case("delay", site, time)


def slowdown(site: str, share: str) -> Case:
    return Case("slowdown", site, share)


def speedup(site: str, share: str, argument: str) -> Case:
    return Case("speedup", site, share, argument)


# Four ranks share two cores by sleeping through their work.
_ASLEEP = "work=sleep"

PROGRAMS = (
    Program(
        "halo",
        "halo.c",
        (
            delay("complete:MPI_Waitall*@1", "200us"),  # Rank 1 has 500 us of slack a step.
            delay("complete:MPI_Waitall*@1", "1500us"),
            delay("complete:MPI_Waitall*@0", "500us"),
            delay("post:MPI_Isend*", "200us"),
            delay("residual:MPI_Allreduce*@1:3", "30ms"),
            slowdown("interior@0", "30%"),
            speedup("interior", "20%", "interior=800"),
            speedup("interior@0", "50%", "skew=0.75"),
            speedup("boundary", "50%", "boundary=200"),
        ),
        arguments="steps=70",
    ),
    Program(
        "pipeline",
        "pipeline.c",
        (
            delay("pass_on:MPI_Send*", "400us"),  # The producer has 800 us of slack an item.
            delay("pass_on:MPI_Send*", "1400us"),
            delay("take:MPI_Recv*", "400us"),
            slowdown("produce", "150%"),
            speedup("produce", "50%", "produce=500"),
            speedup("consume", "25%", "consume=1350"),
            speedup("consume", "75%", "consume=450"),
        ),
        arguments="steps=70",
    ),
    Program(
        "transpose",
        "transpose.c",
        (
            delay("transpose:MPI_Alltoall*@1", "250us"),  # Rank 0 logs for 500 us.
            delay("transpose:MPI_Alltoall*@1", "1100us"),
            delay("norm:MPI_Allreduce*", "300us"),
            slowdown("columns", "50%"),
            speedup("rows", "50%", "rows=300"),
            speedup("logging", "80%", "logging=100"),
        ),
        arguments="steps=70",
    ),
    Program(
        "wavefront",
        "wavefront.c",
        (
            delay("outflow:MPI_Send*@0", "400us"),
            delay("inflow:MPI_Recv*@1", "600us"),
            delay("outflow:MPI_Send*", "300us"),
            speedup("sweep", "30%", "sweep=980"),
            speedup("source", "75%", "source=1000"),
        ),
        ranks=4,
        arguments=f"sweep=1400 source=4000 steps=7 {_ASLEEP}",
    ),
    Program(
        "long pipeline",
        "pipeline.c",
        (
            delay("pass_on:MPI_Send*@1", "300us"),  # The filters have 1 ms of slack.
            delay("pass_on:MPI_Send*@1", "2500us"),
            speedup("consume", "50%", "consume=2000"),
            speedup("filter", "50%", "filter=1500"),
        ),
        ranks=4,
        arguments=f"produce=2000 filter=3000 consume=4000 steps=35 {_ASLEEP}",
    ),
    Program(
        "master-worker",
        "master_worker.c",
        (
            delay("assign:MPI_Send*", "200us"),
            delay("assign:MPI_Send*", "2ms"),  # The master becomes the bottleneck.
            delay("ask:MPI_Send*@2", "4ms"),  # The others take its tasks.
            delay("ask:MPI_Send*", "1ms"),
            speedup("solve", "30%", "solve=3500"),
            speedup("solve", "85%", "solve=750"),
        ),
        ranks=4,
        arguments=f"solve=5000 prepare=600 steps=80 {_ASLEEP}",
    ),
    Program(
        "jacobi",
        "jacobi.c",
        (
            delay("converge:MPI_Allreduce*@0", "4ms"),
            delay("shift:MPI_Sendrecv*", "2ms"),
            slowdown("relax", "100%"),
            speedup("relax", "50%", "relax=0.5"),
            speedup("measure", "75%", "measure=0.25"),
        ),
        arguments="steps=20",
        rounds=15,
    ),
    Program(
        "LAMMPS",
        "in.lattice",
        (
            delay("*CommBrick::reverse_comm*:MPI_Send*", "150us"),
            delay("*CommBrick::forward_comm*:MPI_Send*@0", "300us"),
            delay("*CommBrick::exchange*:MPI_Sendrecv*@1", "8ms"),
            slowdown("*PairLJCut::compute*", "100%"),
        ),
        rounds=15,
    ),
    Program(
        "critical section",
        "critical.c",
        (
            delay("update:mutex", "400us"),
            delay("update:pthread_mutex_lock", "200us"),  # A thread queues for 500 us a step.
            delay("update:pthread_mutex_lock", "1500us"),
            delay("meet:pthread_barrier_wait", "8ms"),
            speedup("update:mutex", "60%", "insert=600"),
        ),
        ranks=0,
        rounds=12,
    ),
    Program(
        "OpenMP tasks",
        "tasks.c",
        (
            delay("major", "1500us"),
            delay("minor", "1ms"),  # It has 2 ms of slack.
            delay("minor", "4ms"),
            delay("*:omp_task", "500us"),
            speedup("major", "75%", "major=1000"),
        ),
        ranks=0,
    ),
    Program(
        "bounded queue",
        "queue.c",
        (
            delay("produce", "500us"),  # The producer is 1 ms an item ahead.
            delay("produce", "2ms"),
            delay("produce@0:30", "40ms"),  # A full queue lasts 16 ms.
            delay("consume", "1ms"),
            speedup("consume", "75%", "consume=500"),
        ),
        ranks=0,
    ),
    Program(
        "Fortran relay",
        "relay.f90",
        (delay("*:MPI_Ssend*", "500us"), delay("*:MPI_Ssend*", "2ms")),
    ),
    Program(
        "mpi4py ensemble",
        "ensemble.py",
        (delay("share:MPI_Allreduce*@1", "2ms"), slowdown("advance@0", "50%")),
    ),
)

# Long work and large changes, so that the effects stand out on a busy machine too.
QUICK = (
    Program(
        "halo",
        "halo.c",
        (
            delay("complete:MPI_Waitall*@1", "80ms"),
            delay("post:MPI_Isend*", "30ms"),
            speedup("interior", "75%", "interior=10000"),
        ),
        arguments=f"interior=40000 steps=5 {_ASLEEP}",
        rounds=3,
    ),
    Program(
        "pipeline",
        "pipeline.c",
        (delay("pass_on:MPI_Send*", "100ms"), speedup("consume", "90%", "consume=8000")),
        arguments=f"produce=30000 consume=80000 steps=5 {_ASLEEP}",
        rounds=3,
    ),
)
