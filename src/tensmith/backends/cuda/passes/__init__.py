"""Rewrites of the graph for a GPU."""
