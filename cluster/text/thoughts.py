"""The ways in which models set their reasoning, and then their answer, apart."""

import re

from cluster.text.formats.base import TAG

Tags = tuple[str, str]  # the opener and the closer

THINK = ("<think>", "</think>")
# Other tags are learned from the template, if it writes an earlier turn's reasoning.
THINK_TAGS = (
    THINK,
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
)
ANSWER_TAGS = (
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),  # Cohere
    ("<|START_TEXT|>", "<|END_TEXT|>"),
    ("", "[END FINAL RESPONSE]"),  # Apriel
)
_OF_THOUGHT = "(?i)think|thought|reason"


def think_tags(source: str, rendered: str, thought: str) -> Tags | None:
    """Finds a template's tags. `rendered` is what it made of turns whose reasoning was `thought`."""
    for opener, closer in THINK_TAGS:
        if re.search(rf"{re.escape(opener)}\s*{thought}\s*{re.escape(closer)}", rendered):
            return opener, closer
    around = re.search(rf"({TAG.pattern})\s*{thought}\s*({TAG.pattern})", rendered)
    if around and re.search(_OF_THOUGHT, around[1]):  # any other tag may be one that starts every turn
        return around[1], around[2]
    return next((tags for tags in THINK_TAGS if any(tag in source for tag in tags)), None)


def seems_to_think(source: str) -> bool:
    """Says whether a template has a switch or a tag for reasoning."""
    return "enable_thinking" in source or any(re.search(_OF_THOUGHT, tag) for tag in TAG.findall(source))


def answer_tags(rendered: str) -> Tags:
    """Finds the tags around the answer itself. Most models have none."""
    found = (tags for tags in ANSWER_TAGS if tags[1] in rendered)
    return next(found, ("", ""))
