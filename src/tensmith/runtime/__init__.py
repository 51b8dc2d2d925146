"""Loads and runs artifacts, without the compiler."""
