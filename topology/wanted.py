"""The versioned lists of the models and the adapters that the cluster should serve.

A list holds one record for each name. Nodes merge their lists, in any order, to the same list.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from topology.protocol_1 import repr_in_protocol_1
from topology.state import FALLBACK_BACKEND, Q8_KV_MARK, Adapter, Model

Record = TypeVar("Record", Model, Adapter)


def merge(known: Mapping[str, Record], heard: Iterable[Record]) -> dict[str, Record]:
    merged = dict(known)
    for record in heard:
        mine = merged.setdefault(record.name, record)
        if mine != record:
            merged[record.name] = max(mine, record, key=_precedence)
    return merged


def _precedence(record: Model | Adapter) -> tuple[object, ...]:
    """Orders the records of one name. The highest version wins, and the rest breaks ties.

    A node of protocol 1 must choose the same record, so what it can see comes first, in the order that it
    uses. After that the longer record wins, because an older node passes one on without the newer fields.

    The exception is version 0, which records have under a new key. They keep the order that they had before.
    """
    old_text = repr_in_protocol_1(record)
    text = repr(record)
    carried = record.carried if record.version == 0 else 0
    if isinstance(record, Adapter):
        return record.version, carried, not record.removed, old_text, len(text), text
    if not record.settled:
        carried = 0  # it must give way to its settled copy, and an older coordinator leaves this out of that
    state = (not record.unloaded, record.settled)
    backends = len({cost.backend for cost in record.costs})  # an older node calls all but the core torch
    return record.version, carried, state, len(old_text), old_text, backends, len(text), text


def carry(record: Record) -> Record:
    """Returns the record for a new key. That may be another cluster's, whose own record must win."""
    return replace(record, version=0, carried=record.carried + record.version)


def sparing_carried(known: Mapping[str, Record], heard: Iterable[Record]) -> list[Record]:
    """Returns what was heard, with a carried record in place of another cluster's removal of its name."""
    records = []
    for record in heard:
        mine = known.get(record.name, record)
        is_foreign = mine.version == 0 and mine.carried not in (0, record.carried)
        if is_foreign and record.removed:
            records.append(replace(mine, version=record.version + 1))
        else:
            records.append(record)
    return records


def amend(known: Mapping[str, Record], record: Record) -> dict[str, Record]:
    """Puts `record` in the list, with a version that overrides the record of that name on every node."""
    old = known.get(record.name)
    if old is None:
        return {**known, record.name: replace(record, version=1)}
    return {**known, record.name: replace(record, version=old.version + 1, carried=old.carried)}


def publish(known: Mapping[str, Record], record: Record) -> dict[str, Record]:
    """Amends the list, unless it already has what `record` asks for."""
    if not satisfies(known, record):
        return amend(known, _with_copies(record, known.get(record.name)))
    if not isinstance(record, Model):
        return dict(known)
    old = with_layer_costs(known[record.name], record)
    seeing = with_mmproj(old, record)
    return {**known, record.name: old} if seeing == old else amend(known, seeing)


def with_mmproj(old: Model, described: Model) -> Model:
    """Gives a record the mmproj that has since appeared beside its file, or replaced the last one there.

    One that is gone stays, since a peer may have it, and so does one on the hub.
    """
    is_pinned = bool(old.mmproj) and not old.folder
    if is_pinned or described.mmproj_revision in ("", old.mmproj_revision):
        return old
    encoders = {(cost.precision, cost.backend): cost.encoder for cost in described.costs}
    costs = []
    for cost in old.costs:
        precision = cost.precision.removesuffix(Q8_KV_MARK)
        fallback = encoders.get((precision, FALLBACK_BACKEND), 0)
        costs.append(replace(cost, encoder=encoders.get((precision, cost.backend), fallback)))
    return replace(old, mmproj=described.mmproj, costs=tuple(costs))


def _with_copies(record: Record, old: Record | None) -> Record:
    """A model keeps its further names when it is described again."""
    if isinstance(record, Model) and isinstance(old, Model) and not old.removed:
        return replace(record, copies=old.copies, unlisted=old.unlisted)
    return record


def with_layer_costs(old: Model, described: Model) -> Model:
    """Gives a record of protocol 1 the layers' own costs, from a new description of the same revision."""
    if (old.revision, old.engine) != (described.revision, described.engine):
        return old
    old = replace(old, division=described.division)
    if any(cost.layers for cost in old.costs):
        return old
    fresh = {(cost.precision, cost.backend): cost for cost in described.costs}
    costs = []
    for cost in old.costs:
        source = fresh.get((cost.precision, cost.backend), cost)
        costs.append(replace(cost, layers=source.layers, order=source.order, encoder=source.encoder))
    if not old.settled:  # it may have been refused only because a GGUF's types were held as q8
        had = {cost.precision for cost in old.costs}
        costs += [cost for cost in described.costs if cost.precision not in had]
    return replace(old, costs=tuple(costs))


def withdraw(known: Mapping[str, Record], record: Record) -> dict[str, Record]:
    """Marks `record` as removed. It stays in the list, so that a node which was away removes it too."""
    if isinstance(record, Model):
        return amend(known, replace(record, unloaded=True, removed=True))
    return amend(known, replace(record, removed=True, files=(), layers=(), examples=(), patterns=()))


def satisfies(known: Mapping[str, Record], record: Record) -> bool:
    """Says whether the list already has what `record` asks for."""
    old = known.get(record.name)
    if old is None:
        return False
    if isinstance(record, Model):
        return _serves(old, record)
    return replace(record, version=old.version, carried=old.carried) == old


def _serves(old: Model, new: Model) -> bool:
    pinned = not (old.folder or new.folder)  # a model from the hub stays at its revision
    return (
        not old.unloaded
        and (pinned or old.revision == new.revision)
        and new.ask.precision in ("", old.precision or old.ask.precision)
        and new.ask.context in (0, old.context or old.ask.context)
        and new.ask.placement in ("auto", old.ask.placement)
        and new.ask.split in ("", old.ask.split)
        and new.ask.draft in ("", old.ask.draft or "ngram")
        and new.ask.template in ("", old.ask.template)
        and new.ask.replicas in ("", old.ask.replicas or "auto")
        and new.preset == old.preset
        and new.ask.kv in ("", old.kv)
    )


def in_order(models: Iterable[Model]) -> tuple[Model, ...]:
    """Sorts the models, with the cluster's default first."""
    return tuple(sorted(models, key=lambda model: (model.embeds, model.unloaded, model.rank, model.name)))
