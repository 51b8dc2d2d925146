"""Turns a list of kernel calls into a memory plan, VM instructions and an artifact."""
