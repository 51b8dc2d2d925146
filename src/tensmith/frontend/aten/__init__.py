"""Turns PyTorch's Core ATen graphs into Tensmith's. PyTorch traces and decomposes, and computes nothing."""
