"""GEMM, which also computes most convolutions."""
