"""The ways in which checkpoints store a mixture's experts. Each becomes the same two stacks."""

from dataclasses import replace

from engines.backends.ops import Mixture
from engines.conversion.views import deinterleaved, mxfp4_source, raw_mxfp4_source
from engines.conversion.weight import Weight
from engines.native.parts import Parts
from engines.precision import GgufType, Precision

_STACK_NAMES = (
    ("input_linear.weight", "output_linear.weight"),
    ("experts.gate_up_proj", "experts.down_proj"),
)


def expert_stacks(parts: Parts, mixture: Mixture, width: int) -> dict[str, Weight]:
    if mixture.clamp:
        return _gpt_oss(parts, mixture, width)
    names = next((names for names in _STACK_NAMES if parts.has(names[0])), None)
    gate_up, down = _stacked(parts, names, mixture, width) if names else _one_by_one(parts, mixture, width)
    return {"gate_up.0": gate_up, "down.0": down}


def _one_by_one(parts: Parts, mixture: Mixture, width: int) -> tuple[Weight, Weight]:
    numbered = parts.has("experts.0.w1.weight")
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    mlp = mixture.mlp_width
    experts = [parts.under(f"experts.{expert}") for expert in range(mixture.experts)]
    rows = {"gate_up_proj": 2 * mlp} if experts[0].has("gate_up_proj.weight") else {gate: mlp, up: mlp}
    gate_ups = [[each.source(f"{name}.weight", rows[name], width) for name in rows] for each in experts]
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


def _gpt_oss(parts: Parts, mixture: Mixture, width: int) -> dict[str, Weight]:
    """Its safetensors hold the experts by input, with gate and up interleaved. A GGUF has undone both."""
    count = mixture.experts
    mlp = mixture.mlp_width
    experts = parts.under("experts")
    if experts.has("gate_proj_bias"):
        gate_up, down = _one_by_one(parts, mixture, width)
        biases = {name: experts.source(f"{name}_proj_bias", count, mlp) for name in ("gate", "up")}
    else:
        gate_up = _gpt_oss_stack(experts, "gate_up_proj", (count, width, 2 * mlp), interleaved=True)
        down = _gpt_oss_stack(experts, "down_proj", (count, mlp, width), interleaved=False)
        biases = {"gate_up": deinterleaved(experts.source("gate_up_proj_bias", count, 2 * mlp))}
    biases["down"] = experts.source("down_proj_bias", count, width)
    weights = {f"expert_{name}_bias": Weight(((source,),)) for name, source in biases.items()}
    return weights | {"gate_up.0": gate_up, "down.0": down}


def _gpt_oss_stack(experts: Parts, name: str, shape: tuple[int, int, int], interleaved: bool) -> Weight:
    """At q8 and q4, MXFP4 stays as it is, which is exact and smaller than either."""
    if not experts.has(f"{name}_blocks"):
        source = experts.source(name, *shape)
    elif experts.precision in (Precision.F32, Precision.BF16):
        source = mxfp4_source(experts.checkpoint, experts.prefix + name, shape)
    else:
        raw = raw_mxfp4_source(experts.checkpoint, experts.prefix + name, shape)
        return Weight(((deinterleaved(raw, dim=1) if interleaved else raw,),), GgufType.MXFP4, verbatim=True)
    return experts.derived(deinterleaved(source) if interleaved else source, transposed=True)
