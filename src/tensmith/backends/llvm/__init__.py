"""Turns loop IR into LLVM text, and that into objects, for any target. Never sees a graph."""
