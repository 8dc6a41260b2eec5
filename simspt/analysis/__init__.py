"""One question a module: pure functions from a graph to tables."""
