"""Guesses a row's next tokens from the text that is already there."""

from collections.abc import Container, Sequence
from itertools import cycle, islice

from hf_paged.core.types import SequenceGroup
from hf_paged.engine.request import DraftSlot, Request
from hf_paged.engine.speculation import Acceptance, Guess

MATCH_LENGTHS = (1, 2, 3, 5, 8, 16)
MAX_SIBLINGS = 8


class NGramDrafter:
    """For one request: guesses that a row goes on as its last tokens did before, in itself or in another sample.

    A guess is judged whether or not it was drafted. Tokens are searched as the characters of a string.
    """

    step_share = 0.0

    def __init__(self) -> None:
        self._kinds = [Acceptance(length / (length + 4)) for length in MATCH_LENGTHS]
        self._guesses: dict[int, Guess] = {}  # by row
        self._texts: dict[int, str] = {}  # by row: its prompt, and its output when it was last read

    def chances(self, draft_slots: list[DraftSlot]) -> list[list[float]]:
        guesses = [self._guess(request, chunk.group.rows[0], room) for request, chunk, room in draft_slots]
        return [[kind.chance for kind in guess.kinds] for guess in guesses]

    def draft(self, draft_slots: list[DraftSlot]) -> list[list[int]]:
        return [self._guesses[chunk.group.rows[0]].tokens[:room] for _, chunk, room in draft_slots]

    def keep_only(self, groups: Container[SequenceGroup]) -> bool:
        return False

    def _guess(self, request: Request, row: int, count: int) -> Guess:
        outputs, repeats = request.decoder.outputs, request.decoder.repeats
        if row in self._guesses:
            self._guesses[row].judge(outputs[row])
        index = row // repeats
        siblings = (index * repeats + (row + step) % repeats for step in range(1, min(repeats, MAX_SIBLINGS + 1)))
        others = [self._text(request, other) for other in siblings]
        start = max(0, len(request.prompts[index]) - MATCH_LENGTHS[-1])  # they have the same prompt
        length, following = _longest_match(self._text(request, row), others, count, start)
        kinds = [self._kinds[sum(n <= length + place for n in MATCH_LENGTHS) - 1] for place in range(len(following))]
        guess = self._guesses[row] = Guess(len(outputs[row]), list(map(ord, following)), kinds)
        return guess

    def _text(self, request: Request, row: int) -> str:
        prompt, output = request.prompts[row // request.decoder.repeats], request.decoder.outputs[row]
        if (text := self._texts.get(row)) is None:
            text = self._texts[row] = _as_text(prompt)
        if (known := len(text) - len(prompt)) < len(output):
            text = self._texts[row] = text + _as_text(output[known:])
        return text


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % 0x110000) for token in tokens])


def _longest_match(text: str, others: list[str], count: int, start: int = 0) -> tuple[int, str]:
    """Find the latest place of the longest end of `text`. Return that length, and up to `count` tokens after it.

    The `others` are searched from `start` on.
    """
    ends = [text[-length:] for length in reversed(MATCH_LENGTHS) if length <= len(text)]
    best, following = 0, ""
    for source in (text, *others):
        while ends and (place := source.rfind(ends[-1], 0 if source is text else start, -1)) >= 0:
            best = len(ends.pop())
            following = source[place + best : place + best + count]
            following = "".join(islice(cycle(following), count)) if source is text else following
    return best, following
