"""Drives a device that has no Python, through the runner's standard streams."""
