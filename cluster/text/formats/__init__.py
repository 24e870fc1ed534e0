"""The ways in which models write tool calls."""

from cluster.text.formats.base import Format
from cluster.text.formats.harmony import Harmony
from cluster.text.formats.json_calls import Granite, Hermes, Llama, MistralArgs, MistralList
from cluster.text.formats.xml_calls import QwenXml

GENERIC = Hermes()  # what a model is asked to write if its template has no format that we know
FORMATS: tuple[Format, ...] = (
    Harmony(),
    QwenXml(),
    MistralArgs(),
    MistralList(),
    Granite(),
    GENERIC,
    Llama(),
)
