"""Recording real programs: the preloaded probe, its build, and symbol names."""
