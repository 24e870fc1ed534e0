"""Which symbolic links in a model's folder are followed.

A model's files are shown to callers and sent to peers, and a folder may come from a stranger's archive.
So a link leads only to what is plainly a model's file.
"""

import re
from pathlib import Path

from engines.formats.signatures import GGUF, SAFETENSORS, SIGNATURE_BYTES, kind_of

WEIGHT_SUFFIXES = (".safetensors", ".gguf")
TEMPLATES = ("chat_template.jinja", "chat_template.json")

_BLOB = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")  # the hub client names a file by its hash
# Each of a model's JSON files has one of these keys near its start, and other programs' files have none.
_MODEL_KEY = re.compile(
    rb'"(architectures|model_type|transformers_version|added_tokens(_decoder)?|tokenizer_class|do_sample|top_p'
    rb"|(bos|eos|pad|unk)_token(_id)?|weight_map|peft_type|base_model_name_or_path|max_seq_length|in_features"
    rb'|word_embedding_dimension|sentence_transformers|similarity_fn_name|idx)"\s*:'
)
_START_BYTES = 1 << 16


def may_follow(folder: Path, name: str) -> bool:
    """Says whether the folder's file of that name may be read. It raises OSError for a broken link."""
    path = folder / name
    target = path.resolve()
    if target.is_relative_to(folder.resolve()):
        return True
    if _BLOB.fullmatch(target.name) and "blobs" in target.parts[-3:-1]:
        return True
    if name.endswith(WEIGHT_SUFFIXES):
        with target.open("rb") as file:
            return kind_of(file.read(SIGNATURE_BYTES)) in (SAFETENSORS, GGUF)
    if target.match(name) and any(target.parents[name.count("/")].glob("*.safetensors")):
        return True  # it is another model's
    if name in TEMPLATES:  # any text passes for one, and callers are shown it
        return False
    with target.open("rb") as file:
        return _MODEL_KEY.search(file.read(_START_BYTES)) is not None
