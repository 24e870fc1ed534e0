"""Tensors that are made as they are stored."""

import pytest
import torch

from cluster.models.store import PartStore
from engines.errors import ModelError
from engines.formats.pieces import Pieces, whole


@pytest.mark.parametrize("count", [2, 4])
def test_a_stack_with_too_few_or_too_many_pieces_is_neither_used_nor_stored(tmp_path, count):
    stack = Pieces((3, 64), [torch.ones(64, dtype=torch.uint8)] * count)
    store = PartStore(tmp_path)
    with pytest.raises(ModelError, match="192 bytes"):
        whole(stack)
    with pytest.raises(ModelError, match="192 bytes"):
        store.write("layer-0", {"stack": stack})
    assert not store.has("layer-0")
