"""Searches the templates' choices by measuring them inside the whole model."""
