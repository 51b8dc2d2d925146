"""Graph rewrites that suit products to the CPU's kernels, one a file."""
