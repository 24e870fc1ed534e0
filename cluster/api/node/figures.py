"""What the status and the list of models both say of a model."""

from cluster.api.fields import Json
from topology.gguf_precisions import shown_precision
from topology.state import (
    NEW_SENTENCE_ENGINE,
    NEWLY_NATIVE_ENGINE,
    RERANKER_ENGINE,
    TRANSFORMERS_ENGINE,
    Model,
)

_SHOWN_ENGINES = {NEWLY_NATIVE_ENGINE: "native", NEW_SENTENCE_ENGINE: "sentence", RERANKER_ENGINE: "sentence"}


def model_fields(model: Model) -> Json:
    return {
        "model": model.name,
        "precision": shown_precision(model.precision or model.ask.precision) or None,
        "context": model.context or model.ask.context or None,
        "kv": _kv_of(model),
        "engine": _SHOWN_ENGINES.get(model.engine, model.engine),
        "embeds": model.embeds,
        "reranks": model.reranks,
        "draft": _draft_of(model),
    }


def _kv_of(model: Model) -> str | None:
    if model.embeds:
        return None
    whole_on_transformers = model.engine == TRANSFORMERS_ENGINE and model.unsplittable
    is_exact = (model.precision or model.ask.precision) == "f32" or whole_on_transformers
    return "f32" if is_exact and model.kv == "f16" else model.kv


def _draft_of(model: Model) -> str:
    if model.embeds:
        return "off"
    if model.drafts:
        return model.drafts[0].name
    return model.ask.draft or "ngram"


def per_second(seconds: float | None) -> float | None:
    return float(f"{1 / seconds:.4g}") if seconds else None
