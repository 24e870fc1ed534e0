import itertools

import pytest
import tokenizers

from cluster.models.folder import Folder
from cluster.protocol.errors import ContextExceeded, InvalidRequest
from cluster.text.language import Language
from cluster.text.pairs import PairReader, Pairs
from engines.select import open_model
from engines.sentence.recipe import read_recipe
from tests.support.sentences import PAIR_TEMPLATE, VOCABULARY, tiny_classifier


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_classifier(tmp_path_factory.mktemp("pairs"))


def reader_of(folder, template=""):
    files = Folder(folder)
    language = Language.open("model", open_model("model", files), template)
    return PairReader(language, read_recipe(files), template_was_given=bool(template))


def spelled(reader, *arguments, context=100, **options):
    (tokens,) = reader.tokens(Pairs(*arguments, **options), context)
    return "".join(VOCABULARY[token % len(VOCABULARY)] for token in tokens)


def test_every_short_pair_is_cut_and_marked_as_the_tokenizers_library_does(folder):
    reader = reader_of(folder)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for context, first, second in itertools.product(range(5, 13), range(14), range(1, 14)):
        query = "abcdefghijklmn"[:first]
        document = "ABCDEFGHIJKLMN"[:second]
        library.enable_truncation(context, strategy="longest_first")
        expected = library.encode(query, document)
        (tokens,) = reader.tokens(Pairs(query, [document]), context)
        marks = [divmod(token, len(VOCABULARY)) for token in tokens]
        assert marks == list(zip(expected.type_ids, expected.ids, strict=True)), (context, first, second)


def test_limits_on_the_document_and_on_the_pair(folder):
    reader = reader_of(folder)
    assert spelled(reader, "q", ["abcdef"], max_document_tokens=2) == "<s>q</s>ab</s>"
    assert spelled(reader, "q", ["abcdef" * 10**6], max_tokens=7) == "<s>q</s>abc</s>"
    assert spelled(reader, "q", ["abc"], context=7, truncate=False) == "<s>q</s>abc</s>"
    with pytest.raises(ContextExceeded, match=r"is 7 tokens, but `query` and `documents\[1\]`"):
        reader.tokens(Pairs("q", ["abc", "abcd"], truncate=False), 7)
    with pytest.raises(ContextExceeded, match="no room"):
        spelled(reader, "q", ["d"], max_tokens=4)


def test_a_cut_keeps_the_end_of_the_template_and_all_of_the_query(folder):
    reader = reader_of(folder, PAIR_TEMPLATE)
    assert spelled(reader, "q", ["abcdef"], max_document_tokens=2) == "<s>Is it?[q]q[d]ab</s>Say:"
    assert spelled(reader, "q", ["abcdef" * 10**6], context=27) == "<s>Is it?[q]q[d]abc</s>Say:"
    with pytest.raises(ContextExceeded, match="leaves none for a document"):
        spelled(reader, "a long query", ["d"], context=27)


@pytest.mark.parametrize(
    ("template", "words"),
    [("{{ messages[0].content }}", "leaves out the query or the document"), ("{% if %}", "is broken")],
)
def test_a_given_template_must_write_both_texts(folder, template, words):
    with pytest.raises(InvalidRequest, match=words):
        spelled(reader_of(folder, template), "q", ["d"])
