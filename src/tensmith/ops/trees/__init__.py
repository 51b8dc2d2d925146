"""Ensembles of decision trees: `forest` describes one, `tables` packs it and `kernel` evaluates it."""
