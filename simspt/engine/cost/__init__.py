"""From a what-if to the cost of each task."""
