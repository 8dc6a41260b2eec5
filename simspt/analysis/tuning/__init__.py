"""The steps of Synthetic Perturbation Tuning, which `screening` puts together."""
