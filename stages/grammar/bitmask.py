"""Reading the bit masks that say which tokens are legal."""

import numpy as np
import numpy.typing as npt

from .matcher import Bitmask

TokenIds = npt.NDArray[np.intp]


def allows(mask: Bitmask, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)


def legal_tokens(mask: Bitmask, most: int) -> TokenIds | None:
    """The legal token ids in ascending order, or None if there are more than `most`."""
    words = mask.nonzero()[0]
    if len(words) > most:
        return None
    bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").nonzero()[0]
    return None if len(bits) > most else words[bits >> 5] * 32 + (bits & 31)
