import codecs
import dataclasses
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.adapters.experts_file import AdapterSpec, read_experts
from cluster.protocol.errors import SetupError
from cluster.protocol.request import Options

TYPED = """{
  "código": {"adapter": "adapters/código",
             "examples": ["¿Por qué no termina?", "反转列表 🦙"],
             "patterns": ["^def ", "\\\\bfor\\\\b"],
             "sampling": {"temperature": 0.2, "max_tokens": 9}},
  "math": {"adapter": "org/math"}
}
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "adapters/código").mkdir(parents=True)

    def read(content):
        (tmp_path / "experts.json").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_experts(tmp_path / "experts.json")

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(read, tmp_path, encoding, newline):
    assert read(TYPED.replace("\n", newline).encode(encoding)) == [
        AdapterSpec(
            "código",
            str(tmp_path / "adapters/código"),
            ("¿Por qué no termina?", "反转列表 🦙"),
            ("^def ", r"\bfor\b"),
            '{"temperature": 0.2, "max_tokens": 9}',
        ),
        AdapterSpec("math", "org/math"),
    ]
    with pytest.raises(SetupError, match=r"line 5, column 27: código\.sampling\.temperature must be"):
        read(TYPED.replace("0.2", "-1").replace("\n", newline).encode(encoding))


@pytest.mark.parametrize(
    ("right", "wrong", "place", "words"),
    [
        ('"math"', '"código"', (6, 3), "código is given twice, first on line 2"),
        ('"patterns"', '"examples"', (4, 14), "código.examples is given twice, first on line 3"),
        ('"examples"', '"Example"', (3, 14), 'código.Example is not a field; did you mean "examples"?'),
        ('{"adapter": "org', '{"adaptor": "org', (6, 12), 'did you mean "adapter"?'),
        ('"max_tokens"', '"zzz"', (5, 47), "the fields here are temperature, top_p"),
        ('"adapter": "org/math"', "", (6, 3), "math.adapter is missing"),
        ('{"adapter": "org/math"}', '"org/math"', (6, 3), "math must be an object"),
        ('["^def ", "\\\\bfor\\\\b"]', '"^def "', (4, 14), "must be a list, in square brackets"),
        ("^def ", "^def (", (4, 27), "código.patterns[0] is not a regular expression: missing )"),
        ("\\\\bfor", "\\bfor", (4, 36), "código.patterns[1] has a backspace"),
        ("\\\\bfor", "\\dfor", (4, 37), "a backslash is written twice"),
        ("^def ", "^def\xa0", (4, 27), "has a no-break space"),
        (": 9", ": 9.5", (5, 47), "must be a whole number, not 9.5"),
        ("反转列表 🦙", " ", (3, 51), "código.examples[1] is empty"),
        ("🦙", "\\ud83e", (3, 51), "código.examples[1]"),
        ("0.2", '"0.2"', (5, 27), 'must be a number, not "0.2"'),
        ("0.2", "NaN", (5, 27), "must be a finite number"),
        ("0.2", "3", (5, 27), "must be less than or equal to 2, not 3"),
        (": 9", ": true", (5, 47), "must be a whole number, not true"),
        ('math"}', 'math"},', (6, 34), "comma"),
        ('  "math"', '  // sums\n  "math"', (6, 3), "no comments"),
        ('"math"', "“math”", (6, 3), "straight double quotes"),
        (' "math"', '\u00a0"math"', (6, 2), "U+00A0"),
        ('"math"', '"math "', (6, 3), "can't be a name"),
        ("9}},", "9}}", (6, 3), "expecting ',' delimiter"),
        ("}\n}", "}", (6, 34), "ends before"),
        ("adapters/código", "adapters/codigo", (2, 14), "there is no folder"),
        ("adapters/código", "adapters\\new", (2, 14), "a backslash is written twice"),
        (TYPED, f"```json\n{TYPED}\n```", (1, 1), "Markdown's code fence"),
        (TYPED, f"{TYPED.rstrip()}\n```", (8, 1), "Markdown's code fence"),
        (TYPED, "", (1, 1), "the file is empty"),
        (TYPED, "\n[]", (2, 1), "must name at least one expert"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, right, wrong, place, words):
    assert right in TYPED
    with pytest.raises(SetupError) as caught:
        read(TYPED.replace(right, wrong))
    assert "experts.json, line {}, column {}: ".format(*place) in str(caught.value)
    assert words in str(caught.value)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_legacy_encoding_is_refused_rather_than_guessed(read, mark):
    with pytest.raises(SetupError, match=r"line 2, column 5: .* save the file as UTF-8"):
        read(mark + TYPED.encode("cp1252", "ignore"))


def test_other_spellings_of_the_same_text_and_numbers_read_the_same(read):
    assert read(unicodedata.normalize("NFD", TYPED).replace(": 9", ": 9.0")) == read(TYPED)


def test_a_windows_path_finds_its_folder(read, tmp_path):
    assert read(TYPED.replace("adapters/", ".\\\\adapters\\\\"))[0].source == str(
        tmp_path / "adapters/código"
    )


def test_every_option_of_a_request_can_be_an_experts(read):
    sampling = {field.name: 1 for field in dataclasses.fields(Options)}
    (expert,) = read(json.dumps({"a": {"adapter": "org/a", "sampling": sampling}}))
    assert json.loads(expert.sampling) == sampling


def test_a_missing_or_huge_file_is_refused(read, tmp_path):
    with pytest.raises(SetupError, match=r"can't read .*absent\.json: No such file"):
        read_experts(tmp_path / "absent.json")
    with pytest.raises(SetupError, match="over the limit"):
        read(TYPED + " " * 2**18)


@settings(max_examples=200)
@given(st.integers(0, len(TYPED)), st.integers(0, 4), st.text('{}[]",:\\ \nu0a\0é', max_size=3))
def test_any_slip_of_the_keyboard_is_read_or_placed(tmp_path_factory, at, deleted, inserted):
    path = tmp_path_factory.getbasetemp() / "slip.json"
    text = TYPED.replace("adapters/código", "org/code")
    path.write_text(text[:at] + inserted + text[at + deleted :], "utf-8")
    try:
        assert read_experts(path)
    except SetupError as error:
        assert ", line " in str(error)
