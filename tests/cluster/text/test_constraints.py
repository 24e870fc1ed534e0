"""Regular expressions, choices and GBNF. Python's `re` says what each should match."""

import itertools
import random
import re
from dataclasses import replace

import pytest

from cluster.entry.prompts import prepare
from cluster.protocol.constraint import Choice, Constraint, Gbnf, Regex
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Request
from cluster.text.gbnf import MAX_REACH
from tests.support.chats import accepts, asking, matcher_for, texts, walks


def held(form):
    return Request(("a",), constraint=Constraint(form, "field"))


def matches(matcher, text):
    matcher = matcher.deep_copy()
    data = list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def random_expression(rng, rules, depth=0):
    """One expression in GBNF and for `re`. It adds the rules that it uses."""
    kind = rng.choice(["leaf"] if depth == 3 else ["leaf", "both", "both", "either", "repeat", "rule"])
    if kind == "leaf":
        return rng.choice(
            [
                ('"a"', "a"),
                ('"ab"', "ab"),
                ('""', ""),
                ("[a-b]", "[ab]"),
                ("[^a]", "[^a]"),
                (".", "."),
                ('"\\n"', "\n"),
                ('"\\u0061"', "a"),
                ("[\\x62-]", "[b-]"),
            ]
        )
    ours, theirs = random_expression(rng, rules, depth + 1)
    if kind == "repeat":
        times = rng.choice(["*", "+", "?", "{2}", "{0,2}", "{1,}"])
        return f"({ours}){times}", f"(?:{theirs}){times}"
    if kind == "rule":
        rules.append(f"rule-{len(rules)} ::= {ours} # a comment")
        return f"rule-{len(rules) - 1}", f"(?:{theirs})"
    more, other = random_expression(rng, rules, depth + 1)
    return (
        (f"{ours} {more}", theirs + other)
        if kind == "both"
        else (f"({ours} |\n {more})", f"(?:{theirs}|{other})")
    )


def test_a_grammar_without_recursion_matches_exactly_what_re_does(speaking):
    samples = ["".join(letters) for n in range(5) for letters in itertools.product("ab\n", repeat=n)]
    for seed in range(100):
        rules = []
        ours, theirs = random_expression(random.Random(seed), rules)
        source = "\n".join([f"root ::= {ours}", *rules])
        matcher = matcher_for(speaking("generic"), held(Gbnf(source)))
        for text in samples:
            assert matches(matcher, text) == bool(re.fullmatch(theirs, text, re.DOTALL)), (source, text)


LISTS = 'root ::= "[" ws (item ("," ws item)*)? "]"\nitem ::= [0-9]+ | root\nws ::= | " "\n'


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (Gbnf('root ::= word "ing"\nword ::= [a-z]+'), ["singing"], ["ing", "sings"]),
        (Gbnf(LISTS), ["[]", "[ 1, [2,[]],33]"], ["[", "[1,]", "[]]"]),
        (Gbnf("\ufeff" + LISTS.replace("\n", "\r\n")), ["[[1]]"], ["1"]),
        (Gbnf(r'root ::= "#\"/\\é" [\]/^] "\U0001F999" |'), ['#"/\\é]🦙', ""], ["#"]),
        (Gbnf('root ::= "<eot>"'), ["<eot>"], [""]),
        (Regex(r"\d{2}/[a-z]+"), ["12/ab"], ["1/a", "12/", "12/ab "]),
        (Regex("^(yes|no)$"), ["no"], ["nope"]),
        (Regex("a\nb|c"), ["a\nb", "c"], ["ac"]),
        (Choice(("a", "a.b", 'é"/\n', "")), ["a", "a.b", 'é"/\n', ""], ["axb", "a."]),
    ],
)
def test_an_answer_is_held_to_its_form(speaking, form, good, bad):
    matcher = matcher_for(speaking("generic"), held(form))
    assert [text for text in good + bad if matches(matcher, text)] == good


@pytest.mark.parametrize("name", ["generic", "opens-think", "switches-think", "harmony"])
def test_a_chats_answer_is_one_of_the_choices_after_any_reasoning(speaking, name):
    request = replace(asking(()), constraint=Constraint(Choice(("yes", "no")), "field"))
    assert {"".join(texts(events)) for events in walks(speaking(name), request, 12)} == {"yes", "no"}


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (Gbnf('main ::= "a"'), "no rule `root`"),
        (Gbnf("root ::= other"), "`other` is not defined"),
        (Gbnf('root ::= ("a"'), "never closed"),
        (Gbnf('root ::= "a"\nb ::= "a")'), "line 2"),
        (Gbnf('start: "a"'), "not GBNF"),
        (Gbnf(r'root ::= "\q"'), r"\q"),
        (Gbnf("root ::= root"), "no reply can satisfy it"),
        (Regex("(a"), "unclosed group"),
        (Regex("a(?=b)"), "look-around"),
    ],
)
def test_a_form_that_cannot_be_enforced_is_refused_with_the_cause(speaking, form, cause):
    with pytest.raises(InvalidRequest, match="can't enforce `field`") as refusal:
        prepare(held(form), speaking("generic"), 100, True)
    assert cause in str(refusal.value)


def test_a_constraint_beside_another_json_format_is_refused(speaking):
    with pytest.raises(InvalidRequest, match="`field` contradicts"):
        prepare(replace(held(Regex("a")), schema={}), speaking("generic"), 100, True)


@pytest.mark.parametrize("last", ['"b"', '"b" root?'])
def test_a_chain_of_rules_is_refused_before_it_overflows_the_stack(speaking, last):
    def chain(links):
        rules = [f'r{n} ::= "a" r{n + 1} | "c"' for n in range(links)]
        return held(Gbnf("\n".join(["root ::= r0", *rules, f"r{links} ::= {last}"])))

    assert accepts(speaking("generic"), chain(MAX_REACH - 2), "a" * (MAX_REACH - 2) + "b")
    with pytest.raises(InvalidRequest, match="the limit is"):
        prepare(chain(MAX_REACH), speaking("generic"), 100, True)


def test_a_damaged_grammar_is_taken_or_refused_and_nothing_else(speaking):
    rng = random.Random(0)
    refused = 0
    for _ in range(500):
        source = list(LISTS)
        for _ in range(rng.randint(1, 3)):
            source[rng.randrange(len(source))] = rng.choice(["", "\\x", "{2,1}", "\0", *'"[]()|*\\^-{}\né'])
        try:
            prepare(held(Gbnf("".join(source))), speaking("generic"), 100, True)
        except InvalidRequest:
            refused += 1
    assert 0 < refused < 500
