"""The text API: strings and chats in, completions out. It is a client of the engine's requests."""

from hf_paged.text.generator import TextGenerator

__all__ = ["TextGenerator"]
