"""Catalog records of real model folders."""

from cluster.control.describer import ModelDescriber
from cluster.text.language_cache import LanguageCache


def describe(repository, text, *arguments, **options):
    return ModelDescriber(repository, LanguageCache(repository)).describe(text, *arguments, **options)
