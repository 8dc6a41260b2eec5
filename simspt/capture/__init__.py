"""Running real programs under the probe, and making runs of what it records."""
