"""This machine's CPU as a device."""
