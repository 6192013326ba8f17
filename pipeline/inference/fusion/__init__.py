"""Combining the posteriors of several streams that see the same targets."""
