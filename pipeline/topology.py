"""The deployment's sizes and ranks. Other code asks a `Topology` for them, and never reads the settings' own."""

from dataclasses import asdict, dataclass

from ..schemas.errors import SetupError

MAX_SIZE = 65_536


@dataclass(frozen=True)
class Topology:
    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    engine_start_index: int = 0
    engine_count: int | None = None
    """How many ranks this process fronts. All from the start index on, by default."""
    rank: int | None = None
    """The rank whose pinned requests a decode worker takes."""

    def __post_init__(self) -> None:
        for name, number in asdict(self).items():
            if type(number) is not int and (number is not None or name not in ("engine_count", "rank")):
                raise SetupError(f"{name} must be a whole number, not {number!r}")
        size = self.data_parallel_size
        for flag, value in (("--data-parallel-size", size), ("--tensor-parallel-size", self.tensor_parallel_size)):
            if not 1 <= value <= MAX_SIZE:
                raise SetupError(f"{flag} must be from 1 to {MAX_SIZE}, not {value}")
        if self.engine_count is not None and self.engine_count < 1:
            raise SetupError(f"--engine-count must be at least 1, not {self.engine_count}")
        if not self.has_rank(self.engine_start_index):
            raise SetupError(f"--engine-start-index {self.engine_start_index} is outside --data-parallel-size {size}")
        fronted = f"ranks {self.ranks[0]} to {self.ranks[-1]} (--engine-start-index, --engine-count)"
        if not self.has_rank(self.ranks[-1]):
            raise SetupError(f"{fronted} are outside --data-parallel-size {size}")
        if self.rank is not None and not self.has_rank(self.rank):
            raise SetupError(f"--data-parallel-rank {self.rank} is outside --data-parallel-size {size}")
        if self.rank is not None and self.rank not in self.ranks:
            raise SetupError(f"--data-parallel-rank {self.rank} is outside {fronted}")

    @property
    def ranks(self) -> range:
        """The ranks that this process fronts."""
        start = self.engine_start_index
        return range(start, self.data_parallel_size if self.engine_count is None else start + self.engine_count)

    @property
    def effective_data_parallel_size(self) -> int:
        """How many engines step together. It is always 1, because each engine holds a whole model and steps alone."""
        return 1

    def has_rank(self, rank: int) -> bool:
        return 0 <= rank < self.data_parallel_size

    def world_size(self, *, include_dp: bool = True) -> int:
        return self.tensor_parallel_size * (self.data_parallel_size if include_dp else 1)
