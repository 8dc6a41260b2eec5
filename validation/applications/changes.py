"""Debian's programs, their inputs, and real changes to them that leave their MPI calls alone."""

import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from validation.common.building import executable
from validation.common.measuring import run

_HERE = Path(__file__).parent
_LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
OPENBLAS = _LIBRARIES / "openblas-serial"
LU_TEST = _LIBRARIES / "scalapack" / "openmpi-tests" / "xdlu"
LAUNCHER = ("mpirun.openmpi", "-np", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,vader")
_WATER = Path("/usr/share/gromacs/top/spc216.gro")


@dataclass(frozen=True)
class Variant:
    arguments: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RealChange:
    program: str
    name: str
    prepare: Callable[[], list[str]]  # Writes the input, and gives the words that run one rank.
    before: Variant
    after: Variant
    # The code that changes, before and after: globs of functions or of their libraries.
    code: tuple[str, ...]

    def commands(self) -> list[list[str]]:
        process = self.prepare()
        return [
            [
                *LAUNCHER,
                *(word for pair in variant.environment.items() for word in ("-x", "=".join(pair))),
                *process,
                *variant.arguments.split(),
            ]
            for variant in (self.before, self.after)
        ]


def water() -> list[str]:
    included = [f'#include "oplsaa.ff/{name}.itp"' for name in ("forcefield", "spc")]
    lines = [*included, "[ system ]", "water", "[ molecules ]", f"SOL {216 * 12}", ""]
    Path("topol.top").write_text("\n".join(lines))
    run(["gmx", "genconf", "-f", _WATER, "-nbox", 3, 2, 2, "-o", "conf.gro"])
    run(["gmx", "grompp", "-f", _HERE / "water.mdp"])
    # Balancing and tuning would move work according to the time that it takes.
    fixed = ["-ntomp", "1", "-npme", "0", "-dlb", "no", "-notunepme"]
    return ["gmx_mpi", "mdrun", *fixed, "-noconfout", "-nobackup"]


def _lu() -> list[str]:
    """The test program has room only for small matrices, so it factorises several."""
    count, block, grid = 20, 64, (1, 2)
    sizes = " ".join(["840"] * count)
    lines = ["'LU'", "'MPI'", "'LU.out'", 6, count, sizes, sizes, 1, block, 1, 1, 1, 1, 1, *grid]
    Path("LU.dat").write_text("".join(f"{line}\n" for line in [*lines, 1.0, "F"]))
    return [str(LU_TEST)]


CHANGES = (
    RealChange(
        "LAMMPS",
        "`eam/opt` for `eam`",
        lambda: executable(_HERE / "in.copper"),
        Variant(),
        Variant("-suffix opt"),
        ("*::PairEAM*",),
    ),
    RealChange(
        "LAMMPS",
        "tabulated and optimised Coulomb forces for analytic ones",
        lambda: executable(_HERE / "in.salt"),
        Variant("-var table 0"),
        Variant("-var table 12 -suffix opt"),
        ("*::PairLJCutCoulLong*", "libm.so*"),
    ),
    RealChange(
        "GROMACS",
        "SIMD kernels for plain ones",
        water,
        Variant("-nsteps 60", {"GMX_DISABLE_SIMD_KERNELS": "1"}),
        Variant("-nsteps 60"),
        ("nbnx?_kernel_*",),
    ),
    RealChange(
        "ScaLAPACK's LU",
        "OpenBLAS for the reference BLAS",
        _lu,
        Variant(environment={"LD_LIBRARY_PATH": str(_LIBRARIES / "blas")}),
        Variant(environment={"LD_LIBRARY_PATH": str(OPENBLAS)}),
        ("libblas*", "libopenblas*"),
    ),
)
