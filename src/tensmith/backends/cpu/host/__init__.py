"""The host in C, for machines with no Python: exported libraries, and the runner."""
