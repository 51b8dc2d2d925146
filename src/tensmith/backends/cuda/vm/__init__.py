"""What the VM loop does differently when kernels and tensors are on a GPU."""
