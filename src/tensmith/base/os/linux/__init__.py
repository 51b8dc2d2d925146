"""The system layer for Linux."""
