"""The text API: strings and chats in, completions out. It is a client of the engine's requests."""

from hf_paged.text.generator import TextGenerator
from hf_paged.text.results import Completion, Score

__all__ = ["Completion", "Score", "TextGenerator"]
