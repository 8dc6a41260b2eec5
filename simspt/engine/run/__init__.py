"""The evaluators, and the one choice among them."""
