"""The reference interpreter: runs a graph as it was written, with one compiled kernel for each operator."""
