"""The one face that decode sees of every grammar backend."""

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
        """Advance by one token that is not an end token. An illegal one changes nothing and gives False."""

    def rollback(self, tokens: int) -> None:
        """Undo that many accepted tokens."""

    def forced_bytes(self) -> bytes:
        """Text that every legal continuation starts with. Empty where working it out could take long."""
