"""The injector plugs into hooks of the probe, and the probe knows nothing of it."""

import re
import subprocess

import pytest

from simspt.capture.building import PROBE_FOLDER

INJECTOR = PROBE_FOLDER / "injector"


def symbols(sources, folder, need):
    """The kinds of the external symbols in the compiled sources, as nm spells them."""
    folder.mkdir()
    command = [need("gcc"), "-std=gnu11", "-c", f"-I{PROBE_FOLDER}", *sources]
    subprocess.run(command, cwd=folder, check=True)
    listing = subprocess.check_output([need("nm"), "-gP", *folder.glob("*.o")], text=True)
    return set(re.findall(r"^(\w+) (\w)", listing, re.MULTILINE))


@pytest.fixture
def probes_files():
    return [path for path in PROBE_FOLDER.rglob("*.[ch]") if INJECTOR not in path.parents]


def test_the_probe_includes_and_names_nothing_of_the_injector(probes_files):
    own = {path.name for path in probes_files}
    for path in probes_files:
        included = re.findall(r'#\s*include "(?:\.\./)?(.*)"', text := path.read_text())
        assert set(included) <= own, path
        assert "inject" not in text.lower(), path


def test_the_probe_reaches_the_injector_only_through_its_own_hooks(tmp_path, need):
    probe = symbols(PROBE_FOLDER.glob("*.c"), tmp_path / "probe", need)
    injector = symbols(INJECTOR.glob("*.c"), tmp_path / "injector", need)
    defined = {name for name, kind in injector if kind not in "Uwv"}
    used = {(name, kind) for name, kind in probe if name in defined}
    header = (PROBE_FOLDER / "probe.h").read_text()
    hooks = re.findall(r"(simspt_\w+)[^;\n]*\s+__attribute__\(\(weak\)\);", header)
    assert "simspt_on_call" in hooks
    assert used == {(hook, "w") for hook in hooks}
