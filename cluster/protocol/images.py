"""The images of a job."""

from dataclasses import dataclass, field

from engines.capabilities import Bidirectional


@dataclass(frozen=True)
class ImageFile:
    digest: str
    data: bytes = field(compare=False, repr=False)


@dataclass(frozen=True)
class JobImage:
    """An image in a prompt."""

    digest: str  # of its file
    positions: tuple[int, ...]  # of the tokens whose embeddings its rows replace
    tiles: int = 1  # they are encoded one by one, and give equally many rows
    columns: int = 0  # of its rows' grid, if RoPE has an axis for each side of it
    bidirectional: int = Bidirectional.NONE
