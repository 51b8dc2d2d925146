"""The templates for GPU kernels, and what they are built from."""
