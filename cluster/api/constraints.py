"""The fields with which vLLM and llama-server constrain an answer."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from cluster.api.body import check_nesting
from cluster.api.chats import ANY_OBJECT
from cluster.api.fields import Fields, Json, Many
from cluster.protocol.constraint import Choice, Constraint, Gbnf, Regex
from cluster.protocol.errors import InvalidRequest

MAX_CHOICES = 10_000


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    schema = from_json(value, allow_inf_nan=False)
    if isinstance(schema, dict):
        check_nesting(schema)
    return schema


SchemaOrItsText = Annotated[Json, BeforeValidator(_parsed, json_schema_input_type=Json | str)]
Texts = Annotated[Many[str], Field(max_length=MAX_CHOICES)]


class StructuredOutputs(Fields):
    unsupported = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    value: SchemaOrItsText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: Texts = []
    grammar: str = Field(default="", description="In GBNF.")

    def constraints(self) -> Iterator[Constraint]:
        yield from _given("structured_outputs.", self.value, self.regex, self.choice, self.grammar)
        if self.json_object:
            yield Constraint(ANY_OBJECT, "structured_outputs.json_object")


class ConstraintFields(Fields):
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrItsText | None = None
    guided_regex: str = ""
    guided_choice: Texts = []
    guided_grammar: str = Field(default="", description="In GBNF.")
    grammar: str = Field(default="", description="In GBNF.")
    json_schema: Json | None = None

    def constraint(self) -> Constraint | None:
        given = [
            *self.structured_outputs.constraints(),
            *_given("guided_", self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar),
        ]
        if self.grammar:
            given.append(Constraint(Gbnf(self.grammar), "grammar"))
        if self.json_schema is not None:
            given.append(Constraint(self.json_schema, "json_schema"))
        for other in given[1:]:
            if other.form != given[0].form:
                raise InvalidRequest(
                    f"`{other.param}` contradicts `{given[0].param}`; send only one of them", other.param
                )
        return given[0] if given else None


def _given(
    prefix: str, schema: Json | None, regex: str, choice: list[str], grammar: str
) -> Iterator[Constraint]:
    if schema is not None:
        yield Constraint(schema, f"{prefix}json")
    if regex:
        yield Constraint(Regex(regex), f"{prefix}regex")
    if choice:
        yield Constraint(Choice(tuple(choice)), f"{prefix}choice")
    if grammar:
        yield Constraint(Gbnf(grammar), f"{prefix}grammar")
