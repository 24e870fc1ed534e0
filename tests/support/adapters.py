"""LoRA adapters made by PEFT, and PEFT's own results with them."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.models import reference


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """For tensors this small, torch's threads only wait on each other, and for long beside busy daemons."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def random_adapter(base, folder, seed=0, strength=0.1, **settings):
    """On all linear layers unless `settings` say otherwise, and strong enough to change every token."""
    model = get_peft_model(reference(base), LoraConfig(**{"target_modules": "all-linear"} | settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = strength * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def adapted(base, *folders, weights=None):
    """With several adapters, PEFT's `cat` merge of them."""
    model = PeftModel.from_pretrained(reference(base), folders[0], adapter_name="a0")
    if len(folders) > 1:
        for index, folder in enumerate(folders[1:], 1):
            model.load_adapter(folder, f"a{index}")
        model.add_weighted_adapter([f"a{i}" for i in range(len(folders))], list(weights), "mix", "cat")
        model.set_adapter("mix")
    return model.eval().requires_grad_(False)
