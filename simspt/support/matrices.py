"""Sparse matrices. SciPy's are slow to import, so that waits until one is needed."""

from typing import Any

from simspt.support.arrays import Array


def sparse(values: Array, row: Array, column: Array, shape: tuple[int, int]) -> Any:
    """Values in the same cell add up."""
    from scipy.sparse import csr_array

    return csr_array((values, (row, column)), shape)
