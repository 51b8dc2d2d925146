"""Turns a graph into an artifact."""
