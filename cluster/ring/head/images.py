"""Encodes images as their prompts' prefill reaches them. It runs on the device's thread.

A tile is encoded only when a running sequence is about to send its rows, so nothing is encoded for pages that came
from the prefix cache. Each tile is a task of its own, and other sequences' frames run in between.
"""

import itertools
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from dataclasses import dataclass

from cluster.machine.device_thread import DeviceThread
from cluster.protocol.errors import RequestError
from cluster.protocol.images import JobImage
from cluster.ring.head.image_positions import rows_between
from cluster.ring.head.scheduler import Step
from cluster.ring.head.sequence import Sequence, SequenceStatus
from engines.batch import ImageRows
from engines.buffers import HiddenStates
from engines.vision.select import Encoder

log = logging.getLogger(__name__)

KEPT_TILES = 4  # whose features are held. So many prompts can be in the middle of an image at once.


@dataclass(frozen=True)
class _Tile:
    """Some of an image's rows, which are encoded together."""

    image: JobImage
    index: int

    @property
    def key(self) -> tuple[str, int]:
        return self.image.digest, self.index

    @property
    def rows(self) -> range:
        """Their indices among the image's."""
        count = len(self.image.positions) // self.image.tiles
        return range(self.index * count, (self.index + 1) * count)


def _tiles_between(sequence: Sequence, start: int, end: int) -> Iterator[tuple[_Tile, range]]:
    """Yields each tile that has rows between the two positions, with the indices of those among its image's."""
    for image, rows in rows_between(sequence.job.images, start, end):
        count = len(image.positions) // image.tiles
        for index in range(rows.start // count, rows[-1] // count + 1):
            tile = _Tile(image, index)
            yield tile, range(max(rows.start, tile.rows.start), min(rows.stop, tile.rows.stop))


class ImageFeatures:
    def __init__(
        self, thread: DeviceThread, on_done: Callable[[Sequence, RequestError | None], None]
    ) -> None:
        """`on_done` hears that a tile has been encoded for the sequence, or why not."""
        self._thread = thread
        self._on_done = on_done
        self._encoder: Encoder | None = None
        self._features = OrderedDict[tuple[str, int], tuple[HiddenStates, ...]]()  # least recently used first
        self._inputs: dict[str, Listed[object]] = {}  # the tiles of the image that was last decoded
        self.busy = False  # a task is queued or running

    def use(self, encoder: Encoder | None) -> None:
        """Takes the encoder or, with None, lets go of it and of all that it made."""
        self._encoder = encoder
        self._features.clear()
        self._inputs.clear()

    def ready_rows(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's next rows can be sent with the tiles that have been encoded."""
        for tile, rows in _tiles_between(sequence, sequence.sent, sequence.prompt_length):
            if tile.key not in self._features:
                return tile.image.positions[rows.start] - sequence.sent
        return sequence.unsent

    def encode_next(self, running: list[Sequence]) -> None:
        """Queues a task for the tile that the oldest sequence lacks, unless one is queued."""
        if self._encoder is None or self.busy:
            return
        upcoming = (
            (sequence, tile)
            for sequence in running
            if sequence.job.images and sequence.status is SequenceStatus.RUNNING
            for tile, _ in itertools.islice(
                _tiles_between(sequence, sequence.sent, sequence.prompt_length), 1
            )
        )
        lacking = []
        for sequence, tile in itertools.islice(upcoming, KEPT_TILES):
            if tile.key in self._features:
                self._features.move_to_end(tile.key)
            else:
                lacking.append((sequence, tile))
        if lacking:
            self.busy = True
            self._thread.submit(lambda: self._task(*lacking[0]))

    def rows_of(self, step: Step) -> ImageRows | None:
        """Gathers the features of the image rows in a frame that has just been scheduled."""
        if self._encoder is None:
            return None
        frame_rows: list[int] = []
        pieces = []
        first_row = 0
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            for tile, rows in _tiles_between(sequence, span.position, span.end):
                frame_rows += (first_row + tile.image.positions[row] - span.position for row in rows)
                own = [row - tile.rows.start for row in rows]
                pieces.append([level.take(own) for level in self._features[tile.key]])
            first_row += span.rows
        if not pieces:
            return None
        embeddings, *additions = map(_joined, zip(*pieces, strict=True))
        return ImageRows(tuple(frame_rows), embeddings, tuple(additions))

    def _task(self, sequence: Sequence, tile: _Tile) -> None:
        fault = None
        try:
            if self._encoder and not sequence.ended:
                self._features[tile.key] = self._encode(self._encoder, sequence, tile)
        except Exception as error:  # it costs this answer, not the deployment
            log.exception("Encoding an image failed")
            number = sequence.job.images.index(tile.image) + 1
            fault = RequestError(f"encoding image {number} of the request failed: {error}")
        if len(self._features) > KEPT_TILES:
            self._features.popitem(last=False)
        self.busy = False
        self._on_done(sequence, fault)

    def _encode(self, encoder: Encoder, sequence: Sequence, tile: _Tile) -> tuple[HiddenStates, ...]:
        digest = tile.image.digest
        if digest not in self._inputs:
            self._inputs.clear()
            file = next(file for file in sequence.job.image_files if file.digest == digest)
            self._inputs[digest] = encoder.tiles(file.data)
        inputs = self._inputs[digest]
        levels = encoder.encode(inputs[tile.index])
        if (len(inputs), levels[0].rows) != (tile.image.tiles, len(tile.rows)):
            raise ValueError(
                f"{len(inputs)} tiles of {levels[0].rows} rows don't fit its tokens in the prompt"
            )
        return levels


def _joined(pieces: Listed[HiddenStates]) -> HiddenStates:
    return HiddenStates(pieces[0].dtype, pieces[0].width, b"".join(piece.data for piece in pieces))
