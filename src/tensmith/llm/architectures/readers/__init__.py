"""Reads each architecture's `config.json`. What is absent has `transformers`' default."""
