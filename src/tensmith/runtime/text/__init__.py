"""Strings and maps, which compiled code knows only as numbers. Only a model that has some imports this."""
