"""The graph IR: typed nodes in execution order, each an operator defined by an index formula."""
