"""The questions that `explain` asks of one replay, one to a module."""
