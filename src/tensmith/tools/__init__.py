"""Tools that look inside a model."""
