"""Turns each fused group of operators into loop IR."""
