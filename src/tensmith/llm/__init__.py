"""Generates text with language models from Hugging Face checkpoints."""

from tensmith.llm.logprobs import TokenLogprob
from tensmith.llm.model import LanguageModel, load
from tensmith.llm.replies.tools import ToolCall
from tensmith.llm.streams import Stream

__all__ = ["LanguageModel", "Stream", "TokenLogprob", "ToolCall", "load"]
