"""The parts of `sweep`: its grid, its journal and its workers."""
