"""A catalog record as a node of protocol 1 sees it. Such a node breaks a tie by the record's `repr`."""

from dataclasses import replace

from topology.state import Q8_KV_MARK, Adapter, Cost, File, LoadOptions, Model

# Each class's name and fields in that protocol. They never change.
_CLASSES: dict[type, tuple[str, str]] = {
    Model: (
        "Model",
        "name folder revision files engine layers max_context own_precision costs ask rank version "
        "precision context unsplittable unloaded removed embeds drafts adapter_bytes",
    ),
    Adapter: (
        "Adapter",
        "name model source folder revision files layer_bytes version removed routed examples patterns "
        "sampling layers",
    ),
    Cost: ("Cost", "precision on_core layer head page working layer_read head_read experts least_cache"),
    LoadOptions: ("Ask", "precision context placement draft template"),
    File: ("File", "name size"),
}


def with_kv_marked(model: Model) -> Model:
    """Returns the record as it is sent. Protocol 1 would drop `ask.kv`, so KV in q8 is said in its precisions.

    A node of that protocol then passes the setting on, plans by its costs, and can't load the model itself.
    """
    if model.kv != "q8":
        return model

    def marked(precision: str) -> str:
        return precision + Q8_KV_MARK if precision else ""

    return replace(
        model,
        own_precision=marked(model.own_precision),
        precision=marked(model.precision),
        ask=replace(model.ask, precision=marked(model.ask.precision)),
    )


def with_kv_unmarked(model: Model) -> Model:
    """Undoes `with_kv_marked`, also for a record that a node of protocol 1 has changed or stored."""
    if not model.own_precision.endswith(Q8_KV_MARK):
        return model
    in_force = model.precision or model.ask.precision or model.own_precision
    kv = "q8" if in_force.endswith(Q8_KV_MARK) else ""
    return replace(
        model,
        own_precision=model.own_precision.removesuffix(Q8_KV_MARK),
        precision=model.precision.removesuffix(Q8_KV_MARK),
        ask=replace(model.ask, precision=model.ask.precision.removesuffix(Q8_KV_MARK), kv=kv),
    )


def repr_in_protocol_1(value: object) -> str:
    if isinstance(value, tuple):
        items = ", ".join(map(repr_in_protocol_1, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if type(value) not in _CLASSES:
        return repr(value)
    class_name, names = _CLASSES[type(value)]
    fields = dict(vars(with_kv_marked(value) if isinstance(value, Model) else value))
    if isinstance(value, Cost):
        fields["on_core"] = value.backend == "core"
    listed = ", ".join(f"{name}={repr_in_protocol_1(fields[name])}" for name in names.split())
    return f"{class_name}({listed})"
