"""The fields of llama-server and vLLM that would change the answer and aren't implemented.

Clients written for those servers send many of them by default, with a neutral value that turns the feature off.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

Neutral = Mapping[str, Container[Any]]  # each field's values that change nothing


@dataclass(frozen=True)
class Numbers:
    """The numbers that pass a test."""

    test: Callable[[float], bool]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and self.test(value)


class _UnscaledAdapters:
    """The lists of llama-server's adapters in which each has the scale 0."""

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, list):
            return False
        return all(isinstance(adapter, dict) and not adapter.get("scale") for adapter in value)


NOT_POSITIVE = Numbers(lambda number: number <= 0)
NEGATIVE = Numbers(lambda number: number < 0)

LLAMA_SERVER: Neutral = {
    "adaptive_target": NEGATIVE,
    "chat_parser": ("",),
    "dry_multiplier": (0,),
    "dynatemp_range": NOT_POSITIVE,
    "generation_prompt": ("",),
    "lora": _UnscaledAdapters(),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": NOT_POSITIVE,
    "post_sampling_probs": (False,),
    "reasoning_budget_tokens": NEGATIVE,
    "response_fields": ([],),
    "t_max_predict_ms": NOT_POSITIVE,
    "tfs_z": (1,),
    "thinking_budget_tokens": NEGATIVE,
    "top_n_sigma": NOT_POSITIVE,
    "typ_p": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}

VLLM: Neutral = {
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": ({},),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structural_tag": (),
    "thinking_token_budget": NEGATIVE,
    "truncate_prompt_tokens": (-1,),  # it would cut only a prompt that gets an error here
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}

OTHER_SERVERS: Neutral = {
    **LLAMA_SERVER,
    **VLLM,
    # Front ends that serve many back ends send these too.
    "mirostat_mode": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "top_a": (0,),
}

EMBEDDINGS: Neutral = {
    "add_special_tokens": (True,),
    "embd_normalize": (2,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "messages": (),
    "normalize": (True,),
    "truncation_side": ("right",),
    "use_activation": (True,),
}
