"""What takes the place of transformers' matrices, so that its modules run on our kernels."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from engines.backends.interface import TensorOps
from engines.formats.matrix import Matrix

# f32 [..., inputs] -> f32 [..., outputs]
Product = Callable[[Tensor], Tensor]


class StoredWeight(Tensor):
    """A module's `weight` whose values are a Matrix in host memory, or zeros if there is none.

    Modules read their weights' dtype and device, and an embedding reads rows. The rare module that does
    anything else with one gets all its values, which is slow but right.
    """

    matrix: Matrix | None
    transposed: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(
        cls, matrix: Matrix | None, shape: Sequence[int], transposed: bool, device: torch.device
    ) -> Tensor:
        weight: StoredWeight = cls._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)
        weight.matrix = matrix
        weight.transposed = transposed
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if operation is torch.ops.aten.embedding.default:
            return args[0]._rows(args[1])
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return operation(*args, **(kwargs or {}))

    def _rows(self, indices: Tensor) -> Tensor:
        if self.matrix is None:
            return torch.zeros(*indices.shape, self.shape[1], device=self.device)
        flat = indices.flatten().cpu()
        if flat.min() < 0 or flat.max() >= self.matrix.outputs:  # the blocks' padding would hide it
            raise ValueError(f"an index is outside an embedding of {self.matrix.outputs} rows")
        return self.matrix.rows(flat).to(self.device).reshape(*indices.shape, -1)

    def _values(self) -> Tensor:
        if self.matrix is None:
            return torch.zeros((), device=self.device).expand(self.shape)
        values = self._rows(torch.arange(self.matrix.outputs))
        return values.T.contiguous() if self.transposed else values


def product(multiply: Callable[[Tensor], Tensor], outputs: int, ops: TensorOps, exact: bool) -> Product:
    """Adapts one of a backend's products to f32 of any shape."""
    dtype = ops.activation_dtype(exact)

    def forward(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(dtype).contiguous()
        y = multiply(rows) if len(rows) else rows.new_empty(0, outputs)
        return y.float().contiguous().view(*x.shape[:-1], outputs)

    return forward


def zero_product(outputs: int) -> Product:
    return lambda x: x.new_zeros(*x.shape[:-1], outputs)


def with_bias(multiply: Product, bias: Tensor | None) -> Product:
    return multiply if bias is None else lambda x: multiply(x).add_(bias)


def routed_experts(module: Any, up: Sequence[Product], down: Sequence[Product]) -> Callable[..., Tensor]:
    """Returns a `forward` for one of transformers' modules of experts. Each expert runs only on its own rows."""
    owner = weakref.ref(module)  # a cycle would keep the weights after the shard is dropped

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts: Any = owner()
        activate = experts._apply_gate if experts.has_gate else experts.act_fn
        mixed = torch.zeros_like(hidden_states)  # [rows, width]
        for expert in top_k_index.unique().tolist():
            rows, ranks = (top_k_index == expert).nonzero(as_tuple=True)
            y = down[expert](activate(up[expert](hidden_states[rows])))
            if experts.has_post_expert_norm:
                y = experts._apply_post_expert_norm(y, top_k_index[rows, ranks])
            mixed.index_add_(0, rows, y * top_k_weights[rows, ranks, None])
        return mixed

    return forward
