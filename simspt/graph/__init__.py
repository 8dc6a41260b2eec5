"""The execution graph: its tables, its builder and the .sspt file."""
