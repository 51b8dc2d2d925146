"""Turns loop IR into machine code. Never sees a graph."""
