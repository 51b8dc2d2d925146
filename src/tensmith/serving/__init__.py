"""Serves a model over HTTP, with OpenAI's interface."""
