"""The multi-fidelity forward model for any sensor (thesis 3.2, algorithm 1)."""
