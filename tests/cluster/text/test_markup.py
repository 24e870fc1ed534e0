import html
import json
import random
import re

import pytest
from markdown_it import MarkdownIt

from cluster.text.markup.renderer import MarkdownRenderer

RENDERER = MarkdownRenderer()
SAMPLES = [
    "# One\n\n### Three *deep*\ntext\nmore\n\n---\n\n* * *",
    "**bold** *it* ***both*** _i_ ~~gone~~ **a *b* c** *a **b** c* **H**yper",
    r"snake_case_name, 2 * 3 * 4, \*not\*, `a*b*c`, `` a`b ``, **`x`**, &amp;",
    "```python\ndef f():\n    return '<b>' # `a|b`\n\n```\nafter\n\n~~~\nunfinished",
    "- a\n- b\n  - c\n- e\n\n3. x\n4. y\n\n   second\n5. z",
    "> quoted\n> - item\n>\n> > deeper",
    "| a | b |\n| --- | --- |\n| `1` | x \\| y |\n| 2 |\n\nafter",
    "[site](https://example.com/a_(b)) and <https://example.com/x> [**b**](mailto:a@example.com)",
    "<script>alert(1)</script> <img src=x onerror=alert(1)> [x](javascript:alert(1)) a < b & c",
]


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node["children"]))


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements(node["children"])


def found(text, tag):
    return [each for each in elements(RENDERER.render(text)) if each["tag"] == tag]


@pytest.mark.parametrize("text", SAMPLES)
def test_plain_markdown_has_the_elements_and_the_text_of_markdown_its_html(text):
    reference = MarkdownIt("js-default", {"breaks": True}).render(text)
    nodes = RENDERER.render(text)
    assert [each["tag"] for each in elements(nodes) if each["tag"] != "span"] == re.findall(
        r"<(\w+)", reference
    )
    words = html.unescape(re.sub(r"<[^>]*>", "", reference))
    assert re.sub(r"\s", "", "".join(map(text_of, nodes))) == re.sub(r"\s", "", words)


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "__init__ and __main__.py",
        "x**2 + y**2 = (a+b)*(c+d)*e",
        "*args and **kwargs",
        "It costs $5, or $10 for two, or 5$ and 6$.",
        "Set $HOME/$USER and ${A}/${B}",
        r"Broken \(\left( x^\) TeX",
        "[1]: notes",
    ],
)
def test_what_only_looks_like_markup_reads_as_typed(text):
    assert RENDERER.render(text) == [{"tag": "p", "attributes": {}, "children": [text]}]


@pytest.mark.parametrize(
    ("text", "display"),
    [
        (r"so \(a_1 < b_2\).", "inline"),
        ("so $a_1 < b_2$.", "inline"),
        ("so $$a_1 < b_2$$.", "block"),
        (r"\[ a_1 < b_2 \]", "block"),
        ("So:\n$$\na_1\n<\nb_2\n$$\nafter", "block"),
        ("- So:\n  \\[\n  a_1 <\n  b_2\n  \\]", "block"),
    ],
)
def test_each_delimiter_gives_mathml(text, display):
    (formula,) = found(text, "math")
    assert (text_of(formula), formula["attributes"]["display"]) == ("a1<b2", display)


def test_a_formulas_lines_are_not_markdown():
    assert [text_of(each) for each in found("$$\na\n=\nb\n+ c\n$$", "math")] == ["a=b+c"]


def test_a_pipe_in_code_or_maths_stays_in_its_cell():
    table = "| a | b | c | d | e |\n|-|-|-|-|-|\n| `a|b` | `c\\|d` | $|x|$ |$5|$6|"
    assert [text_of(cell) for cell in found(table, "td")] == ["a|b", "c|d", "|x|", "$5", "$6"]


@pytest.mark.parametrize("language", ["python", "console", "diff", "unheard-of", ""])
def test_highlighting_changes_no_character(language):
    source = "\n$ ls\n\tif x:  # é\n+ 1"
    assert [text_of(each) for each in found(f"```{language}\n{source}\n```", "code")] == [source]


def test_only_web_and_mail_addresses_become_links():
    text = (
        "![a](https://a.example/x.png) https://b.example/y [c](/cluster/status) [d](data:image/png;base64,AA)"
    )
    assert [each["attributes"]["href"] for each in found(text, "a")] == [
        "https://a.example/x.png",
        "https://b.example/y",
    ]


def test_any_text_gives_a_tree_without_images_or_the_stand_in_for_pipes():
    pieces = [
        *"*_`~#>-|[]()!\\<\n\n  $^{}",
        "```",
        "1. ",
        "x",
        r"\(",
        r"\)",
        r"\frac",
        "](https://a.example)",
    ]
    generator = random.Random(1)
    texts = ["".join(generator.choices(pieces, k=40)) for _ in range(500)]
    texts += [sample[:end] for sample in SAMPLES for end in range(len(sample))]  # as they stream
    texts += [">" * 2000, "*a " * 1000 + "b* " * 1000, "$" + "{" * 1500 + "}" * 1500 + "$", "- " * 1000]
    for text in texts:
        nodes = json.loads(RENDERER.to_json(text))["nodes"]
        assert "img" not in {each["tag"] for each in elements(nodes)}
        assert "\ufdd0" not in json.dumps(nodes, ensure_ascii=False)
