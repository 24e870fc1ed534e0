"""Runs one sequence's tokens through a whole model, by transformers' own `forward`."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, MoEModelOutput

from engines.hf.architecture import Architecture
from engines.hf.slots import SlotState

SCORE_PAIRS = 1 << 20  # queries times keys in one call, which bounds the memory of attention's scores


class Runner(Protocol):
    def run(self, state: SlotState, rows: Tensor, output_rows: int, prompt: int) -> Tensor:
        """Moves the state past those rows, and returns the output for the last `output_rows` of them."""

    def logits(self, outputs: Tensor) -> Tensor: ...


def last(rows: Tensor, count: int) -> Tensor:
    return rows[max(0, len(rows) - count) :]


class CausalRunner:
    """Runs a whole decoder-only model. Its rows are tokens, and its outputs are logits already."""

    def __init__(self, architecture: Architecture, model: Any) -> None:
        self._architecture = architecture
        self._model = model

    def run(self, state: SlotState, rows: Tensor, output_rows: int, prompt: int) -> Tensor:
        if state.cache is None:
            state.cache = DynamicCache(config=self._model.config)
        end = state.position + len(rows)
        outputs = []
        while state.position < end:
            step = 1 if self._architecture.stepwise and state.position else max(1, SCORE_PAIRS // end)
            piece = last(rows, end - state.position)[:step]
            kept = max(0, output_rows - (end - state.position - len(piece)))
            outputs.append(last(self._advance(state, piece, kept), kept))
            state.position += len(piece)
        return torch.cat(outputs)

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def _advance(self, state: SlotState, rows: Tensor, output_rows: int) -> Tensor:
        return self._call(state, rows[:, 0], output_rows)

    def _call(self, state: SlotState, tokens: Tensor, output_rows: int) -> Tensor:
        positions = torch.arange(state.position, state.position + len(tokens), device=tokens.device)
        optional = {"position_ids": positions[None], "logits_to_keep": max(1, min(output_rows, len(tokens)))}
        given = {name: value for name, value in optional.items() if name in self._architecture.arguments}
        output = self._model(
            input_ids=tokens[None], cache=state.cache, use_cache=True, return_dict=True, **given
        )
        logits: Tensor = output.logits[0]
        return logits


class EncoderDecoderRunner:
    """Gives the prompt to the encoder. In its last token's place, the decoder takes the start token."""

    def __init__(self, architecture: Architecture, model: Any) -> None:
        config = architecture.config
        self._model = model
        start = getattr(config, "decoder_start_token_id", None)
        self._start = (config.pad_token_id or 0) if start is None else start
        # Switch's experts drop the tokens of one call beyond their capacity. A resumed answer must lose none.
        self._step = max(1, getattr(config, "expert_capacity", architecture.max_context))
        self._encoding: Any = MoEModelOutput if hasattr(config, "expert_capacity") else BaseModelOutput

    def run(self, state: SlotState, rows: Tensor, output_rows: int, prompt: int) -> Tensor:
        tokens = rows[:, 0]
        if state.position == 0:
            if not 0 < prompt <= len(tokens) or output_rows > len(tokens) - prompt + 1:
                raise ValueError(
                    f"a first span of {len(tokens)} wants {output_rows} after a prompt of {prompt}"
                )
            encoder = self._model.encoder
            state.encoded = encoder(input_ids=tokens[None, :prompt], return_dict=True).last_hidden_state
            state.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
            tokens = torch.cat([tokens.new_tensor([self._start]), tokens[prompt:]])
        outputs = [
            self._model(
                encoder_outputs=self._encoding(last_hidden_state=state.encoded),
                decoder_input_ids=piece[None],
                cache=state.cache,
                use_cache=True,
                return_dict=True,
            ).logits[0]
            for piece in tokens.split(self._step)
        ]
        state.position += len(rows)
        return last(torch.cat(outputs), output_rows).clone()

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs
