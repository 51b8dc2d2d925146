"""Races text generation against llama.cpp."""
