"""Fitting the status heads of a network whose posterior is already trained."""
