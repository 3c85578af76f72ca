"""The text API: strings and chats in, completions out."""

from hf_paged.session import Completion, Score
from hf_paged.text.generator import TextGenerator

__all__ = ["Completion", "Score", "TextGenerator"]
