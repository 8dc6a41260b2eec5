"""Whether the tape's lanes compile to vector instructions."""

import re
from collections import Counter

import numba

import simspt
from simspt.kernels import tape

# Arithmetic on packed doubles, in x86 and then in AArch64.
_VECTOR = re.compile(
    r"^\s+(v?(?:max|add|mul)pd|f(?:maxnm|max|cmgt|add|mul)(?=\s+v\d+\.2d))\s", re.M
)


def vector_instructions() -> dict[str, int]:
    """How often each occurs in the kernel that plays a tape."""
    simspt.sweep("model:pipeline,ranks=2", vary="latency=1us..8us:8", set={"links": "unlimited"})
    # Code that came from the cache cannot be inspected, so it is compiled again.
    kernel = tape._play
    options = {name: value for name, value in kernel.targetoptions.items() if name != "nopython"}
    fresh = numba.njit(kernel.signatures[0], **options)(kernel.py_func)
    return in_assembly(fresh.inspect_asm(fresh.signatures[0]))


def in_assembly(text: str) -> dict[str, int]:
    return dict(sorted(Counter(_VECTOR.findall(text)).items()))


def are_vectorised(instructions: dict[str, int]) -> bool:
    """A step takes a maximum, a product and a sum."""
    return all(re.search(kind, " ".join(instructions)) for kind in ("max|cmgt", "mul", "add"))


def test_the_lanes_compile_to_vector_instructions():
    assert are_vectorised(vector_instructions())


def test_scalar_code_does_not_pass_for_vectors():
    scalar = "\tvmaxsd\t%xmm1, %xmm0\n\tvmulsd\t%xmm1, %xmm0\n\tvaddsd\t%xmm1, %xmm0\n"
    assert not are_vectorised(in_assembly(scalar))
    assert are_vectorised(in_assembly(scalar.replace("sd", "pd")))
