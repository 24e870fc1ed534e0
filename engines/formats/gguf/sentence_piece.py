"""SentencePiece's BPE with byte fallback. A GGUF file has each piece's score, which implies the merges."""

import math

from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, normalizers

from engines.formats.gguf.byte_level import listed_merges
from engines.formats.gguf.metadata import Metadata
from engines.formats.gguf.vocabulary import Scheme, Vocabulary

SPACE = "\u2581"
MAX_PIECE_CHARACTERS = 512  # SentencePiece's own limit


def sentence_piece(keys: Metadata, vocabulary: Vocabulary) -> Scheme:
    keys.require("remove_extra_whitespaces", False)
    if "precompiled_charsmap" in keys:
        keys.refuse("precompiled_charsmap")
    tokens = list(vocabulary.tokens)
    prefixed = keys.flag("add_space_prefix", True)
    unknown = next((tokens[number] for number in vocabulary.of_type(TokenType.UNKNOWN)), None)
    pipeline = Tokenizer(models.BPE(unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding: list[decoders.Decoder] = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if prefixed:
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    else:
        for number in vocabulary.of_type(TokenType.USER_DEFINED):  # they are looked for in the raw text
            tokens[number] = tokens[number].replace(SPACE, " ")
    pipeline.normalizer = normalizers.Sequence(encoding)
    pipeline.decoder = decoders.Sequence(decoding)
    merges = listed_merges(keys, vocabulary) if keys.text("model") == "gemma4" else _merges(keys, vocabulary)
    return Scheme(pipeline, tokens, merges, adds_bos=True)


def _merges(keys: Metadata, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Returns every way to join two pieces into a third, the best-scored first."""
    tokens = vocabulary.tokens
    scores = keys.numbers("scores", len(vocabulary.tokens))
    numbers = [n for n in vocabulary.of_type(TokenType.NORMAL) if 0 < len(tokens[n]) <= MAX_PIECE_CHARACTERS]
    if len({scores[number] for number in numbers}) == 1:
        # A file made from tokenizer.json has no real scores. Pieces are numbered by rank, but for spaces.
        scores = [-number if token.strip(SPACE) else -math.inf for number, token in enumerate(tokens)]
    # SentencePiece settles a tie, as among runs of spaces, leftmost first: so a run grows before another starts.
    numbers.sort(key=lambda number: (-scores[number], -len(tokens[number])))
    pieces = [tokens[number] for number in numbers]
    known = set(pieces)
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in known and piece[cut:] in known
    ]
