"""The collectives' generated code, in loop IR."""
