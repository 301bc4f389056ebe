"""The interface through which decode uses any grammar backend."""

from typing import Protocol

import numpy as np
import numpy.typing as npt

Bitmask = npt.NDArray[np.int32]
"""One row of ceil(vocabulary / 32) words. Bit `t % 32` of word `t // 32` is set where token `t` is legal."""


class Matcher(Protocol):
    """Follows one answer through its grammar. Any call may be slow or raise, so none runs on the step thread."""

    def fill_mask(self, mask: Bitmask) -> None:
        """Overwrite `mask`. End tokens are legal exactly where the text so far is complete."""

    def accept(self, token: int) -> bool:
        """Advance by one token, which must not be an end token. An illegal token changes nothing and returns False."""

    def rollback(self, tokens: int) -> None:
        """Undo that many accepted tokens."""

    def forced_bytes(self) -> bytes:
        """The text that every legal continuation starts with. Empty if computing it could take long."""
