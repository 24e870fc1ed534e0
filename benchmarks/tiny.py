"""A tiny random model with a real tokenizer and chat template, for measuring everything but the arithmetic."""

import shutil
from pathlib import Path

from tests.support.models import SMOL, hub_folder, tiny_llama


def tiny_with_real_tokenizer(folder: Path, context: int, layers: int) -> Path:
    tiny_llama(
        folder,
        vocab_size=49152,
        num_hidden_layers=layers,
        max_position_embeddings=context,
        bos_token_id=1,
        eos_token_id=2,
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub_folder(SMOL) / name, folder / name)
    return folder
