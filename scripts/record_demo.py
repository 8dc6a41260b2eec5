"""Make the recording that `simspt demo` falls back on: python scripts/record_demo.py"""

import tempfile
from dataclasses import replace
from pathlib import Path

import simspt
from simspt.lab.demo import SHIPPED_RUN


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        result = simspt.demo(folder)
        if not result.recorded:
            raise SystemExit("This needs an MPI and two cores.")
        run = simspt.load(result.run)
    # Nothing of the machine that made it is shipped.
    kept = ("format", "date", "simspt", "mpi", "clock")
    provenance = {key: run.notes.provenance[key] for key in kept}
    sites = tuple(replace(site, file=site.file and Path(site.file).name) for site in run.sites)
    notes = replace(run.notes, provenance=provenance, warnings=())
    replace(run, sites=sites, notes=notes).save(SHIPPED_RUN)


if __name__ == "__main__":
    main()
