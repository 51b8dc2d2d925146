"""Templates that turn each fused group into loop IR for a CPU."""
