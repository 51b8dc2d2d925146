"""The loop IR: structured statements over pure expressions, with a builder, a printer and a verifier."""
