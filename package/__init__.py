"""Posterior samples, calibrated poses and uncertainty from cheap sensors.

`vlip.pipeline.api` holds the public functions and classes.
"""

__version__ = "0.4.0"
