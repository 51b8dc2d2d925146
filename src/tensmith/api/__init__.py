"""`compile`, `load`, `Model` and the compile cache."""
