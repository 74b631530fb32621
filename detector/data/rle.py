"""COCO's run-length encoding. It needs only NumPy.

The counts are the lengths of alternating runs of background and object, down each column in turn. As text, each count
after the third is its difference from the one two before, in groups of five bits with a sixth that says more follow.
"""

import numpy as np

_FIRST_CHARACTER = ord("0")
_MORE, _SIGN, _BITS = 0x20, 0x10, 0x1F
_MAX_GROUPS = 7  # of one count, which has 32 bits


def decode_counts(text: str | bytes) -> np.ndarray:
    """Return the counts that compressed text stands for. Raise ValueError if it is no such text."""
    groups = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8) - np.int64(_FIRST_CHARACTER)
    groups = groups.astype(np.int64, copy=False)
    if not len(groups) or (groups >> 6).any() or groups[-1] & _MORE:
        raise ValueError("the counts are not COCO's compressed text")
    lasts = np.flatnonzero(groups < _MORE)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    lengths = lasts - firsts + 1
    shifts = 5 * (np.arange(len(groups)) - firsts.repeat(lengths))
    counts = np.add.reduceat((groups & _BITS) << shifts, firsts)
    counts -= (groups[lasts] >= _SIGN).astype(np.int64) << 5 * lengths
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def encode_counts(counts: np.ndarray) -> str:
    """Return the counts as compressed text."""
    values = counts.astype(np.int64)
    values[3:] -= counts[1:-2]
    shifted = values[:, None] >> 5 * np.arange(_MAX_GROUPS)
    more = (shifted < -_SIGN) | (shifted >= _SIGN)
    used = np.concatenate([np.ones((len(values), 1), bool), more[:, :-1]], axis=1)
    return ((shifted & _BITS) + more * _MORE + _FIRST_CHARACTER)[used].astype(np.uint8).tobytes().decode()
