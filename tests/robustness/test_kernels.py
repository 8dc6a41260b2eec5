"""Where compiled code is kept, what loading it imports, and what it compiles to."""

import os
import subprocess
import sys

import pytest

from validation.speed import lanes

MODULE = """
import errno, sys
import numpy as np
from numba.core.caching import IndexDataCacheFile
from simspt.compiled import kernel

@kernel
def squares(count):
    return np.arange(count) ** 2

def no_space(*_):
    raise OSError(errno.EDQUOT, "Disk quota exceeded")

if "full" in sys.argv:
    IndexDataCacheFile._save_data = no_space
assert squares(4).sum() == 14
print("loaded" if squares.stats.cache_hits else "compiled")
"""


@pytest.fixture
def call(tmp_path):
    (tmp_path / "module.py").write_text(MODULE)
    ours = ("SIMSPT_CACHE", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    env = {name: value for name, value in os.environ.items() if name not in ours}

    def run(*arguments, **variables):
        command = [sys.executable, tmp_path / "module.py", *arguments]
        return subprocess.check_output(command, env=env | variables, text=True).strip()

    return run


def test_a_read_only_install_and_home_still_keep_kernels(call, tmp_path):
    # Files where folders should be stop even root from writing.
    for blocked in ("__pycache__", "home"):
        (tmp_path / blocked).touch()
    places = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    assert [call(**places), call(**places)] == ["compiled", "loaded"]


def test_a_full_disk_or_a_damaged_cache_only_costs_a_compilation(call, tmp_path):
    assert call("full") == "compiled"
    (index,) = tmp_path.glob("__pycache__/*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    assert [call(), call()] == ["compiled", "loaded"]


def test_a_warm_predict_imports_neither_the_compiler_nor_the_large_libraries():
    script = (
        "import sys, simspt; simspt.predict('model:halo', set={'latency': 'x2'});"
        "print(*{'scipy.linalg', 'pandas', 'networkx', 'numba.np.arraymath'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script]
    # The first call may have to compile.
    assert any(not subprocess.check_output(command).strip() for _ in range(2))


def test_the_lanes_compile_to_vector_instructions():
    assert lanes.are_vectorised(lanes.vector_instructions())


def test_scalar_code_does_not_pass_for_vectors():
    scalar = "\tvmaxsd\t%xmm1, %xmm0\n\tvmulsd\t%xmm1, %xmm0\n\tvaddsd\t%xmm1, %xmm0\n"
    assert not lanes.are_vectorised(lanes.in_assembly(scalar))
    assert lanes.are_vectorised(lanes.in_assembly(scalar.replace("sd", "pd")))
