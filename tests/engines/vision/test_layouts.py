"""The tokens that the entry node counts are the rows that transformers' image processors lead to."""

import json
import random
from types import SimpleNamespace

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from engines.errors import ModelError
from engines.formats.pieces import whole
from engines.select import open_model
from engines.vision.layouts import Gemma4Layout, PixtralLayout, QwenLayout, TiledLayout
from engines.vision.towers import TOWERS
from tests.support.models import edit_config
from tests.support.shards import Folder
from tests.support.vision import SEEING, seeing_model

TOWER = SimpleNamespace(patch_size=2, spatial_merge_size=2, temporal_patch_size=2, pooling_kernel_size=2)
# Each layout, and the rows of a tile that its processor has made.
ROWS = {
    TiledLayout(tile=8, tile_rows=4): lambda tile: 4,
    PixtralLayout(longest=220, cell=4): lambda tile: tile["image_sizes"].prod() // 16,
    QwenLayout(cell=4): lambda tile: tile["image_grid_thw"].prod() // 4,
    Gemma4Layout(cell=4): lambda tile: (tile["image_position_ids"][..., 0] >= 0).sum() // 4,
}


@pytest.mark.parametrize("layout", ROWS, ids=lambda layout: type(layout).__name__)
def test_any_size_has_as_many_tokens_as_rows(layout):
    rng = random.Random(0)
    tower = TOWERS[type(layout)](layout, TOWER)
    sizes = [(round(2 ** rng.uniform(1, 8.6)), round(2 ** rng.uniform(1, 8.6))) for _ in range(120)]
    for size in [(1, 1), (200, 1), (1, 200), (220, 220), (400, 100), (300, 400), *sizes]:
        expansion = layout.expand(*size)
        tiles = tower.tiles(Image.new("RGB", size))
        rows = sum(int(ROWS[layout](tile)) for tile in tiles)
        assert (expansion.tiles, expansion.text.count(layout.row_token)) == (len(tiles), rows), size
        if expansion.columns:
            assert expansion.columns == tiles[0]["image_grid_thw"][0, 2] // 2


def test_a_fault_in_the_encoder_leaves_a_model_that_serves_text(tmp_path):
    def vision():
        return open_model("seer", Folder(tmp_path)).vision

    weights = seeing_model(tmp_path, "idefics3") / "model.safetensors"
    config = json.loads((tmp_path / "config.json").read_text())
    edit_config(tmp_path, lambda config: config["vision_config"].update(patch_size=0))
    assert "patch_size must be a whole number" in vision()
    edit_config(tmp_path, lambda edited: edited.update(config))

    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file({name: tensor for name, tensor in tensors.items() if "connector" not in name}, weights)
    with pytest.raises(ModelError, match="no tensor connector"):
        vision().encoder(exact=True)
    save_file({name: tensor for name, tensor in tensors.items() if "vision" not in name}, weights)
    assert vision() == "its checkpoint has no image encoder"


def test_gemma_3s_tensors_are_found_under_their_published_names(tmp_path):
    weights = seeing_model(tmp_path, "gemma3") / "model.safetensors"
    names = open_model("seer", Folder(tmp_path)).vision.encoder(exact=True).convert().keys()
    published = {
        name.replace("vision_model.", "").replace(
            "vision_tower.", "vision_tower.vision_model."
        ): tensor.clone()
        for name, tensor in load_file(weights).items()
    }
    assert "vision_tower.vision_model.post_layernorm.weight" in published
    save_file(published, weights)
    assert open_model("seer", Folder(tmp_path)).vision.encoder(exact=True).convert().keys() == names


@pytest.mark.parametrize("name", SEEING)
def test_the_planned_weights_are_those_that_are_converted(tmp_path, name):
    vision = open_model("seer", Folder(seeing_model(tmp_path, name))).vision
    for exact in (True, False):
        converted = sum(whole(tensor).nbytes for tensor in vision.encoder(exact).convert().values())
        assert vision.memory(exact, "core") - vision.working == converted
