"""Symbolic sizes, scalar and vector expressions, index formulas and math functions."""
