"""Real runs: delay injection, verification and calibration."""
