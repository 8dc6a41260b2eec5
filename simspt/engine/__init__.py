"""Lowering a graph to tasks, and the evaluators that time them."""
