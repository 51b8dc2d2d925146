"""Object code to a flat position-independent image."""
