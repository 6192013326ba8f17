"""What scripts and notebooks need: arrays and distributions as inputs, densities and plots."""
