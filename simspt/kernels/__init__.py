"""Every compiled function, over flat arrays. Do not use `:=` in a kernel: numba mistypes it."""
