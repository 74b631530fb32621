"""COCO's run-length encoding.

The counts are the lengths of alternating runs of background and object, down each column in turn. As text, each count
after the third is its difference from the one two before, in groups of five bits with a sixth that says more follow.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

_FIRST_CHARACTER = ord("0")
_MORE, _SIGN, _BITS = 0x20, 0x10, 0x1F
_MAX_GROUPS = 7  # of one count, which has 32 bits


def decode_counts(texts: Sequence[str | bytes]) -> list[np.ndarray]:
    """Return the counts that each compressed text stands for. Raise ValueError if one is no such text."""
    if not texts:
        return []
    joined = b"".join(text.encode() if isinstance(text, str) else text for text in texts)  # one pass is faster
    groups = np.frombuffer(joined, np.uint8).astype(np.int64) - _FIRST_CHARACTER
    text_lasts = np.cumsum([len(text) for text in texts]) - 1
    if not all(texts) or (groups >> 6).any() or (groups[text_lasts] & _MORE).any():
        raise ValueError("the counts are not COCO's compressed text")
    lasts = np.flatnonzero(groups < _MORE)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    lengths = lasts - firsts + 1
    shifts = 5 * (np.arange(len(groups)) - firsts.repeat(lengths))
    values = np.add.reduceat((groups & _BITS) << shifts, firsts)
    values -= (groups[lasts] >= _SIGN).astype(np.int64) << 5 * lengths
    all_counts = [values[begin:end] for begin, end in pairwise([0, *lasts.searchsorted(text_lasts, "right").tolist()])]
    for counts in all_counts:
        counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return all_counts


def encode_counts(counts: np.ndarray) -> str:
    """Return the counts as compressed text."""
    if counts.ndim != 1:
        raise ValueError("the counts of an RLE are neither text nor a list of numbers")
    values = counts.astype(np.int64)
    values[3:] -= counts[1:-2]
    shifted = values[:, None] >> 5 * np.arange(_MAX_GROUPS)
    more = (shifted < -_SIGN) | (shifted >= _SIGN)
    used = np.concatenate([np.ones((len(values), 1), bool), more[:, :-1]], axis=1)
    return ((shifted & _BITS) + more * _MORE + _FIRST_CHARACTER)[used].astype(np.uint8).tobytes().decode()
