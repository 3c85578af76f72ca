"""Tells a rounding tie from a wrong token, by the scores that stock itself chose from."""

import torch
from torch.overrides import TorchFunctionMode

TIE = "a rounding tie"
TOLERANCE = 2e-5  # of a score's size, or of 1: some tens of float32's steps, for sums taken in another order
RULED_OUT = -1e8  # beam search marks candidates by adding -1e9


def _tied(best, other):
    return (best - other).abs() <= TOLERANCE * best.abs().clamp_min(1)


class _Choices(TorchFunctionMode):
    """Records the scores of each greedy choice, and whether any ranking of beam candidates was close."""

    def __init__(self):
        super().__init__()
        self.scores, self.has_close_ranking = [], False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.argmax, torch.multinomial):
            self.scores.append(args[0])
        elif func is torch.topk and args[0].ndim == 2:
            count = (kwargs or {}).get("k") or args[1]
            ranked = args[0].topk(min(count + 1, args[0].shape[1])).values
            self.has_close_ranking |= bool((_tied(ranked[:, :-1], ranked[:, 1:]) & (ranked[:, 1:] > RULED_OUT)).any())
        return func(*args, **(kwargs or {}))


def is_rounding_tie(generate, actual, has_beams):
    """`generate` makes stock's call again. Each row of `actual` may leave it only for a token that scored as well."""
    with _Choices() as choices:
        expected = generate()
    if has_beams:
        return choices.has_close_ranking
    expected, actual = (getattr(output, "sequences", output) for output in (expected, actual))
    start, width = expected.shape[1] - len(choices.scores), min(expected.shape[1], actual.shape[1])
    differs = expected[:, :width] != actual[:, :width]
    for row in differs.any(1).nonzero()[:, 0].tolist():
        column = int(differs[row].byte().argmax())
        if column < start:
            return False
        scores = choices.scores[column - start][row]
        if not _tied(scores[expected[row, column]], scores[actual[row, column]]):
            return False
    return bool(differs.any())
