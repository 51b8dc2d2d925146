"""The convolutions that are not one GEMM: direct, and Winograd's."""
