"""Finds the embedding and the output matrix, which a checkpoint may store once or twice, whatever its flag says.

The rules are transformers'. Where both are stored, each is used as it is. Where one is, and config.json ties
them, it serves as both. Two that are tied and equal are held once.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint, expect
from engines.native.config import DecoderConfig

log = logging.getLogger(__name__)

# Where the decoder lies: alone, inside a model that also has a vision tower, or saved without its output matrix.
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "")
_OUTPUTS = ("language_model.lm_head.weight", "lm_head.weight")
_SAMPLED_ROWS = 32
_LAST_ROWS = 512  # added tokens lie here, and a fine-tune may have trained only theirs
_COMPARED_WEIGHTS = 1 << 22  # at a time


@dataclass(frozen=True)
class VocabularyTensors:
    """The names of the tensors that have a row for each token."""

    embedding: str
    output: str
    unread_copy: str = ""  # a second tensor, which is taken to equal the embedding

    @property
    def tied(self) -> bool:
        return self.embedding == self.output


def decoder_root(checkpoint: Checkpoint) -> str:
    """Returns the prefix of the decoder's tensors."""
    return next((root for root in _ROOTS if f"{root}norm.weight" in checkpoint.entries), _ROOTS[0])


def find_vocabulary(config: DecoderConfig, checkpoint: Checkpoint) -> VocabularyTensors:
    """Reads some rows of a tied matrix that is stored twice, and otherwise nothing."""
    embedding = f"{decoder_root(checkpoint)}embed_tokens.weight"
    output = next((name for name in _OUTPUTS if name in checkpoint.entries), _OUTPUTS[-1])
    stored = [name for name in (embedding, output) if name in checkpoint.entries]
    if len(stored) == 1 and (config.tied or config.tied_by_wrapper):
        return VocabularyTensors(stored[0], stored[0])
    for name in (embedding, output):
        expect(checkpoint, name, (config.vocab_size, config.width))
    if config.tied and _look_alike(checkpoint, embedding, output):
        return VocabularyTensors(embedding, embedding, unread_copy=output)
    return VocabularyTensors(embedding, output)


def check_copy(checkpoint: Checkpoint, tensors: VocabularyTensors) -> None:
    """Raises ModelError unless the copy that was only sampled equals the embedding in every row."""
    if not tensors.unread_copy:
        return
    rows, width = checkpoint.entries[tensors.embedding].shape
    step = max(1, _COMPARED_WEIGHTS // width)
    slices = [(start, min(start + step, rows)) for start in range(0, rows, step)]
    if not _equal_rows(checkpoint, tensors.embedding, tensors.unread_copy, slices):
        raise ModelError(
            f"{tensors.unread_copy} differs from {tensors.embedding}, though config.json ties them; "
            "set tie_word_embeddings to false there"
        )


def _look_alike(checkpoint: Checkpoint, embedding: str, output: str) -> bool:
    rows = checkpoint.entries[embedding].shape[0]
    slices = [(max(0, rows - _LAST_ROWS), rows)]
    slices += [(start, min(start + _SAMPLED_ROWS, rows)) for start in (0, rows // 2)]
    try:
        return _equal_rows(checkpoint, embedding, output, slices)
    except ModelError as error:  # stored parts must load without the hub, and `check_copy` guards new ones
        log.warning("Taking %s to equal the embedding, as config.json says, since %s", output, error)
        return True


def _equal_rows(checkpoint: Checkpoint, one: str, other: str, slices: Iterable[tuple[int, int]]) -> bool:
    for start, end in slices:
        first, second = (checkpoint.rows(name, start, end).float() for name in (one, other))
        if not first.equal(second):
            return False
    return True
