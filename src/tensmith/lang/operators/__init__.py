"""The operator library under NumPy's names. Each is a function of graph nodes, lifted by `operator`."""
