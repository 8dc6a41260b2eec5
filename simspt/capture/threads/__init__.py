"""From the records of threads, locks, OpenMP and markers to edges, holds and regions."""
