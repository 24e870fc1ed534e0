"""Chooses the engine for a model."""

from collections.abc import Mapping
from typing import Any

from engines.interface import Engine
from engines.native.config import read_config
from engines.native.engine import NativeEngine


def engine_for(config: Mapping[str, Any]) -> Engine:
    """From a model's config.json. Raises ModelError if no engine can run it."""
    return NativeEngine(read_config(config))
