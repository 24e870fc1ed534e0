"""The built-in tools that the client runs. OpenAI's models know them, and ours see each as a function."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import AliasChoices, Field, ValidationError, model_validator

from cluster.api.chats import arguments_text
from cluster.api.fields import Fields, Json, Many, Strings
from cluster.protocol.request import Call, Message, Tool

STRING = {"type": "string"}
TIMEOUT = {"type": "integer", "description": "The time limit, in milliseconds"}
DIFF = (
    "For create_file, every line of the file, each after a +. For update_file, hunks that each begin with a line "
    "@@, and then have lines that begin with a space (kept), a - (removed) or a + (added)."
)


class ExecAction(Fields):
    type: Literal["exec"] = "exec"
    command: Many[str]
    env: Strings = {}
    timeout_ms: int | None = None
    user: str | None = None
    working_directory: str | None = None


class ShellAction(Fields):
    commands: Many[str]
    max_output_length: int | None = None
    timeout_ms: int | None = None


class PatchOperation(Fields):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    @model_validator(mode="after")
    def _check_diff(self) -> Self:
        if self.diff is None and self.type != "delete_file":
            raise ValueError(f"{self.type} needs a `diff`")
        return self


@dataclass(frozen=True, kw_only=True)
class _Definition:
    description: str
    properties: Json
    required: list[str]
    arguments: type[Fields]
    field: str  # of the call's item, which holds the arguments


DEFINITIONS = {
    "local_shell": _Definition(
        description="Runs a program on the user's machine, and returns its output.",
        properties={
            "command": {
                "type": "array",
                "items": STRING,
                "description": "The program, and then its arguments",
            },
            "working_directory": STRING,
            "timeout_ms": TIMEOUT,
        },
        required=["command"],
        arguments=ExecAction,
        field="action",
    ),
    "shell": _Definition(
        description="Runs shell commands on the user's machine, and returns the output of each.",
        properties={"commands": {"type": "array", "items": STRING}, "timeout_ms": TIMEOUT},
        required=["commands"],
        arguments=ShellAction,
        field="action",
    ),
    "apply_patch": _Definition(
        description="Creates, updates or deletes one file.",
        properties={
            "type": STRING | {"enum": ["create_file", "update_file", "delete_file"]},
            "path": STRING,
            "diff": STRING | {"description": DIFF},
        },
        required=["type", "path"],
        arguments=PatchOperation,
        field="operation",
    ),
}


class LocalEnvironment(Fields):
    unsupported = {"skills": ([],)}

    type: Literal["local"]


class BuiltInTool(Fields):
    type: Literal["local_shell", "shell", "apply_patch"]
    environment: LocalEnvironment | None = None

    @property
    def name(self) -> str:
        return self.type

    def tool(self) -> Tool:
        known = DEFINITIONS[self.type]
        parameters = {"type": "object", "properties": known.properties, "required": known.required}
        return Tool(self.name, known.description, parameters)

    def call_fields(self, arguments: str) -> Json | None:
        """Words the model's arguments as this tool's own kind of item. None if they don't fit it."""
        known = DEFINITIONS[self.type]
        try:
            checked = known.arguments.model_validate_json(arguments)
        except ValidationError:
            return None
        return {"type": f"{self.type}_call", known.field: checked.model_dump(exclude_none=True)}


def _call(call_id: str, name: str, arguments: Fields) -> Message:
    text = arguments_text(arguments.model_dump(exclude_defaults=True))
    return Message("assistant", calls=(Call(call_id, name, text),))


class LocalShellCall(Fields):
    type: Literal["local_shell_call"]
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    action: ExecAction

    def message(self) -> Message:
        return _call(self.call_id, "local_shell", self.action)


class LocalShellResult(Fields):
    type: Literal["local_shell_call_output"]
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    output: str

    def message(self) -> Message:
        return Message("tool", self.output, name="local_shell", call_id=self.call_id)


class ShellCall(Fields):
    type: Literal["shell_call"]
    call_id: str
    action: ShellAction

    def message(self) -> Message:
        return _call(self.call_id, "shell", self.action)


class CommandOutput(Fields):
    stdout: str = ""
    stderr: str = ""
    outcome: Json


class ShellResult(Fields):
    type: Literal["shell_call_output"]
    call_id: str
    output: Many[CommandOutput]

    def message(self) -> Message:
        text = "\n".join(arguments_text(each.model_dump()) for each in self.output)
        return Message("tool", text, name="shell", call_id=self.call_id)


class PatchCall(Fields):
    type: Literal["apply_patch_call"]
    call_id: str
    operation: PatchOperation

    def message(self) -> Message:
        return _call(self.call_id, "apply_patch", self.operation)


class PatchResult(Fields):
    type: Literal["apply_patch_call_output"]
    call_id: str
    status: Literal["completed", "failed"]
    output: str = ""

    def message(self) -> Message:
        text = f"{self.status}: {self.output}" if self.output else self.status
        return Message("tool", text, name="apply_patch", call_id=self.call_id)


BuiltInItem = LocalShellCall | LocalShellResult | ShellCall | ShellResult | PatchCall | PatchResult
