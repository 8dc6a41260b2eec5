"""Machine parameters, machine files, and what messages and collectives cost."""
