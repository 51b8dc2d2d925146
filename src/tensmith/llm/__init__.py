"""Generates text with language models from Hugging Face checkpoints."""

from tensmith.llm.model import LanguageModel, load
from tensmith.llm.streams import Stream

__all__ = ["LanguageModel", "Stream", "load"]
