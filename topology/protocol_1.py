"""A catalog record as a node of protocol 1 sees it. Such a node breaks a tie by the record's `repr`."""

from topology.state import Adapter, Cost, File, LoadOptions, Model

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


def repr_in_protocol_1(value: object) -> str:
    if isinstance(value, tuple):
        items = ", ".join(map(repr_in_protocol_1, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if type(value) not in _CLASSES:
        return repr(value)
    class_name, names = _CLASSES[type(value)]
    fields = dict(vars(value))
    if isinstance(value, Cost):
        fields["on_core"] = value.backend == "core"
    listed = ", ".join(f"{name}={repr_in_protocol_1(fields[name])}" for name in names.split())
    return f"{class_name}({listed})"
