"""NVIDIA's GPUs as devices, through the driver alone."""
