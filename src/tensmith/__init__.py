"""Tensmith compiles deep-learning models to native code, and runs them."""
