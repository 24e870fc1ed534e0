"""Makes the decoder's head and layers from stored parts, on a device."""

from collections.abc import Callable

import torch
from torch import Tensor

from engines.backends.ops import Experts, Linear, Mixture, Ops
from engines.backends.torch.ops import plus
from engines.formats.matrix import Matrix
from engines.interface import Part
from engines.native.config import Config, LayerConfig
from engines.native.decoder import Gated, Head, Layer
from engines.native.weights import Weight


class Assembly:
    def __init__(
        self,
        config: Config,
        part: Part,
        weights: dict[str, Weight],
        ops: Ops,
        experts: Callable[[Mixture, Linear, Matrix, Matrix], Experts] | None = None,
    ) -> None:
        self._config = config
        self._part = part
        self._weights = weights
        self._ops = ops
        self._experts = experts or (
            lambda mixture, router, gate_up, down: ops.experts(mixture, gate_up, down)
        )

    def head(self) -> Head:
        output = self._linear("embedding" if self._config.tied else "output")
        return Head(self._matrix("embedding.0"), self._norm("norm"), output)

    def layer(self, config: LayerConfig) -> Layer:
        heads = config.attention.heads
        family = self._config.family
        head_norms = None
        if family.head_norms:
            head_norms = self._norm("head_norms").view(2, -1)[[0] * heads.queries + [1] * heads.kv]
        return Layer(
            attention=config.attention,
            attention_norm=self._norm("attention_norm"),
            qkv=self._linear("qkv"),
            head_norms=head_norms,
            attention_out=self._linear("attention_out"),
            attention_out_norm=self._norm("attention_out_norm") if family.gemma else None,
            mlp_norm=self._norm("mlp_norm"),
            mlp=self._mlp(config),
            mlp_out_norm=self._norm("mlp_out_norm") if family.gemma else None,
        )

    def _mlp(self, config: LayerConfig) -> Gated | Linear:
        if config.mixture:
            router = self._linear("router")
            experts = self._experts(config.mixture, router, self._matrix("gate_up.0"), self._matrix("down.0"))
            return lambda x, add=None: plus(experts(x, router(x.float())), add)
        return Gated(self._linear("gate_up"), self._linear("down"))

    def _norm(self, name: str) -> Tensor:
        return self._part[name].to(self._ops.device) + int(self._config.family.gemma)

    def _matrix(self, key: str) -> Matrix:
        weight = self._weights[key]
        assert weight.form is not None
        return Matrix(weight.form, weight.outputs, weight.inputs, self._part[key])

    def _linear(self, name: str) -> Linear:
        pieces = [self._ops.linear(self._matrix(key)) for key in self._weights if key.startswith(f"{name}.")]
        bias = self._part[f"{name}_bias"].to(self._ops.device) if f"{name}_bias" in self._weights else None
        if bias is None and len(pieces) == 1:
            return pieces[0]

        def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
            y = torch.cat([piece(x) for piece in pieces], dim=1) if len(pieces) > 1 else pieces[0](x)
            return plus(y if bias is None else y.add_(bias), add)

        return linear
