"""The ways in which models write tool calls. One that `learned.py` can't derive is described here, as a `Layout`."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

from cluster.text.formats.base import Format
from cluster.text.formats.harmony import Harmony
from cluster.text.formats.json_calls import Apriel, Granite, Hermes, Llama, MistralArgs, MistralList
from cluster.text.formats.layout import Layout
from cluster.text.formats.literals import Braces, Literals
from cluster.text.formats.tagged import Tagged

_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
_DEEPSEEK_END = "<｜tool▁calls▁end｜>"
_DSML_ARGUMENTS = Tagged('<｜DSML｜parameter name="$key" string="$is_string">$value</｜DSML｜parameter>\n')
_GEMMA_OBJECT = Braces("{", ":", "}")

GENERIC = Hermes()  # what a model is asked to write if its template has no format that we know
# A template gets the first of those that fit it best.
FORMATS: tuple[Format, ...] = (
    Harmony(),
    Layout(
        "Qwen3-Coder XML",
        call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        arguments=Tagged(
            "<parameter=$key>\n$value\n</parameter>\n",
            unclosed=("\n<parameter=", "\n</function>\n</tool_call>"),
        ),
        between="\n",
        tokens=("<function=", "<parameter="),
        sign=r"<tool_call>\s*<function=\w+>\s*<parameter=",
        optional_opener=True,
    ),
    MistralArgs(),
    MistralList(),
    Granite(),
    GENERIC,
    Llama(),
    Apriel(),
    Layout(
        "Gemma 4",
        call="<|tool_call>call:$name$arguments<tool_call|>",
        arguments=Literals(_GEMMA_OBJECT, _GEMMA_OBJECT, comma=",", quote='<|"|>'),
    ),
    Layout(
        "GLM-4.5",
        call="<tool_call>$name\n$arguments</tool_call>",
        arguments=Tagged("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
        between="\n",
    ),
    Layout(
        "GLM-4.7",
        call="<tool_call>$name$arguments</tool_call>",
        arguments=Tagged("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
    ),
    Layout(
        "DeepSeek V3",
        start=_DEEPSEEK_CALLS,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        between="\n",
        end=_DEEPSEEK_END,
        sign="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    ),
    Layout(
        "DeepSeek V3.1",
        start=_DEEPSEEK_CALLS,
        call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        end=_DEEPSEEK_END,
    ),
    *(
        Layout(
            f"DeepSeek {version}",
            start=f"<｜DSML｜{section}>\n",
            call='<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
            arguments=_DSML_ARGUMENTS,
            end=f"</｜DSML｜{section}>",
            tokens=("｜DSML｜",),
        )
        for version, section in (("V3.2", "function_calls"), ("V4", "tool_calls"))
    ),
    Layout(
        "Kimi K2",
        start="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>functions.$name:$number<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        ids="functions.$name:$number",
    ),
    Layout(
        "MiniMax M2",
        start="<minimax:tool_call>\n",
        call='<invoke name="$name">\n$arguments</invoke>\n',
        arguments=Tagged('<parameter name="$key">$value</parameter>\n'),
        end="</minimax:tool_call>",
    ),
    Layout(
        "Command A",
        start="<|START_ACTION|>[\n",
        call='    {"tool_call_id": "$number", "tool_name": "$name", "parameters": $arguments}',
        between=",\n",
        end="\n]<|END_ACTION|>",
    ),
    Layout(
        "GigaChat 3.1",
        start="<|function_call|>",
        call='{"name": "$name", "arguments": $arguments}',
        between=None,
    ),
    Layout(
        "LFM2",
        start="<|tool_call_start|>[",
        call="$name$arguments",
        arguments=Literals(
            Braces("(", "=", ")"), Braces("{", ": ", "}", quotes_keys=True), comma=", ", python=True
        ),
        between=", ",
        end="]<|tool_call_end|>",
        sign=r"<\|im_start\|>system\nList of tools: (<\|tool_list_start\|>)?\[",
    ),
)
