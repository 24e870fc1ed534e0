"""The ways in which checkpoints store a mixture's experts. Each becomes the same two stacks."""

from dataclasses import replace

from engines.backends.ops import Mixture
from engines.conversion.weight import Weight
from engines.native.parts import Parts

_STACK_NAMES = (
    ("input_linear.weight", "output_linear.weight"),
    ("experts.gate_up_proj", "experts.down_proj"),
)


def expert_stacks(parts: Parts, mixture: Mixture, width: int) -> dict[str, Weight]:
    names = next((names for names in _STACK_NAMES if parts.has(names[0])), None)
    gate_up, down = _stacked(parts, names, mixture, width) if names else _one_by_one(parts, mixture, width)
    return {"gate_up.0": gate_up, "down.0": down}


def _one_by_one(parts: Parts, mixture: Mixture, width: int) -> tuple[Weight, Weight]:
    numbered = parts.has("experts.0.w1.weight")
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    mlp = mixture.mlp_width
    experts = [parts.under(f"experts.{expert}") for expert in range(mixture.experts)]
    gate_ups = [[each.source(f"{name}.weight", mlp, width) for name in (gate, up)] for each in experts]
    downs = [[each.source(f"{down}.weight", width, mlp)] for each in experts]
    return parts.matrix(gate_ups), parts.matrix(downs)


def _stacked(parts: Parts, names: tuple[str, str], mixture: Mixture, width: int) -> tuple[Weight, Weight]:
    """Reads two tensors that hold all the experts. Qwen3-VL's are by input, which only their shapes show."""
    gate_up, down = names
    count = mixture.experts
    mlp = mixture.mlp_width
    by_input = {gate_up: (count, width, 2 * mlp), down: (count, mlp, width)}
    transposed = all(parts.has(name) and parts.shape(name) == shape for name, shape in by_input.items())

    def stack(name: str) -> Weight:
        _, inputs, outputs = by_input[name]
        shape = by_input[name] if transposed else (count, outputs, inputs)
        return replace(parts.matrix([[parts.source(name, *shape)]]), transposed=transposed)

    return stack(gate_up), stack(down)
