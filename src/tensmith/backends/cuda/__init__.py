"""The back end for NVIDIA's GPUs: kernels in PTX, which the host's VM launches."""
