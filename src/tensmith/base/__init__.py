"""Data types, errors, target descriptions and resource ownership."""
