import numpy as np
import pytest
from onnx import helper

import tensmith
from tensmith.base.errors import InputError, ModelError
from tests.frontend.onnx.models import imported
from tests.frontend.onnx.text_models import AWKWARD, agrees, parse, texts

SENTENCES = ["The cat's hat, the CAT", "", "  a-b--c  d ", "naïve Straße İΣ ᾳ", "x\0y z\0", "the"]


def of_strings(*nodes: str, shape: str = "n"):
    """A model with an output for each of the nodes, which all read `x`."""
    outputs = ", ".join(f"y{place}" for place in range(len(nodes)))
    body = " ".join(f"y{place} = {node} (x)" for place, node in enumerate(nodes))
    return parse(f"(string[{shape}] x) => ({outputs}) {{ {body} }}")


def test_strings_are_joined_split_matched_and_sorted():
    model = parse("""(string[n] x, string[m, 1] z) => (joined, a, b, c, d, matched, distinct, places) {
        joined = StringConcat (x, z)
        a, b = StringSplit <maxsplit = 1> (x)
        c, d = StringSplit <delimiter = "-"> (joined)
        matched = RegexFullMatch <pattern = "a.?|.|\\\\pL+ .*"> (x)
        distinct, places = Unique (x)
    }""")
    agrees(model, {"x": texts(AWKWARD + SENTENCES), "z": texts([["\0"], ["-é"]])})


def test_strings_and_numbers_are_hashed():
    model = parse("""(string[n] x, int64[2] whole, float[2] real) => (uint32[n] a, int32[n] b, c, d) {
        a = com.microsoft.MurmurHash3 (x)
        b = com.microsoft.MurmurHash3 <seed = -7, positive = 0> (x)
        c = com.microsoft.MurmurHash3 <seed = 42> (whole)
        d = com.microsoft.MurmurHash3 (real)
    }""")
    numbers = {"whole": np.array([-1, 2**40]), "real": np.array([0.1, -0.0], np.float32)}
    agrees(model, {"x": texts(AWKWARD + SENTENCES), **numbers})


def test_any_whitespace_splits_as_the_specification_says():
    with tensmith.compile(parse("(string x) => (y, n) { y, n = StringSplit (x) }")) as model:
        assert [each.tolist() for each in model.run({"x": " a\tb \n"})] == [["a", "b"], 2]


def test_normalizer_drops_stopwords_and_changes_each_character_alone():
    settings = [
        'case_change_action = "UPPER", locale = "C.UTF-8"',
        'case_change_action = "LOWER", locale = "C.UTF-8", stopwords = ["THE", "É"]',
        'case_change_action = "UPPER", locale = "C", stopwords = ["a", "the"], is_case_sensitive = 1',
    ]
    model = of_strings(*(f"StringNormalizer <{each}>" for each in settings), shape="1, n")
    agrees(model, {"x": texts([AWKWARD + SENTENCES])}, {"x": texts([["the", "the"]])})


def test_tokenizer_cuts_by_pattern_separators_or_characters():
    settings = [
        'mark = 0, mincharnum = 1, tokenexp = "[a-zA-Z0-9_]+"',
        'mark = 1, mincharnum = 3, tokenexp = "[a-z\']+"',
        'mark = 0, mincharnum = 2, tokenexp = "a|\\\\pL*"',
        'mark = 1, mincharnum = 2, separators = [" ", "-|--", "[,ï]"]',
        'mark = 0, mincharnum = 1, separators = ["x*"]',
        'mark = 1, mincharnum = 1, separators = [""]',
    ]
    model = of_strings(*(f'com.microsoft.Tokenizer <pad_value = "#", {x}>' for x in settings), shape="n, m")
    agrees(model, {"x": texts(SENTENCES).reshape(3, 2)}, {"x": texts([[""]])})


def test_a_pattern_takes_linear_time_and_needs_valid_text():
    with tensmith.compile(of_strings('RegexFullMatch <pattern = "(a+)+b">')) as model:
        assert model.run({"x": ["a" * 100_000, "aab"]})[0].tolist() == [False, True]
        with pytest.raises(InputError, match="needs valid Unicode"):
            model.run({"x": ["\ud800"]})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('RegexFullMatch <pattern = "(a)\\\\1">', "not a regular expression of RE2"),
        ('com.microsoft.Tokenizer <mark = 0, mincharnum = 1, pad_value = "", separators = ["("]>', "RE2"),
        ('com.microsoft.Tokenizer <mark = 0, mincharnum = 1, pad_value = "">', "separators or a tokenexp"),
        ('com.microsoft.Tokenizer <mark = 0, mincharnum = 2, pad_value = "", tokenexp = ".">', "must be 1"),
    ],
)
def test_senseless_patterns_are_refused_at_compile_time(node, message):
    with pytest.raises(ModelError, match=message):
        imported(of_strings(node))


def test_numbers_become_strings():
    model = parse("""(double[n] x, int64[m] i, string like) => (a, b, c, d, e) {
        a = Cast <to = 8> (x)
        half = Cast <to = 10> (x)
        b = CastLike (half, like)
        c = Cast <to = 8> (i)
        truth = Cast <to = 9> (i)
        d = Cast <to = 8> (truth)
        e = CastLike (c, i)
    }""")
    x = np.array([0.1, -0.0, 1e10, 123456789.123, 1e-7, np.nan, np.inf, -np.inf])
    agrees(model, {"x": x, "i": np.array([0, -(2**63), 2**63 - 1]), "like": texts("")})


def test_strings_become_the_numbers_that_they_start_with():
    numerals = [" 12abc", "1e3", "2.7", "-1", "+300", "0x1.8p1", "1_0", "007", "1e", "5.", "0.5"]
    agrees(of_strings(*(f"Cast <to = {to}>" for to in (1, 2, 6, 9, 11, 13))), {"x": texts(numerals)})
    agrees(of_strings("Cast <to = 1>"), {"x": texts(["+INF", "nAn", "-infinity", ".5", "1e39"])})


def test_what_is_no_number_is_named():
    with tensmith.compile(of_strings("Cast <to = 1>", "Cast <to = 7>")) as model:
        for text, message in [
            ("", "'' is not a number"),
            ("٣", "'٣' is not a number"),
            ("1e400", "does not fit float64"),
            ("inf", "not an integer"),
            (str(2**63), "does not fit 64 bits"),
        ]:
            with pytest.raises(InputError, match=f"node .*{message}"):
                model.run({"x": ["1", text]})


@pytest.mark.parametrize(("mode", "least", "skips"), [("TF", 1, 0), ("TFIDF", 1, 2), ("IDF", 2, 1000)])
def test_tf_idf_counts_grams_of_strings(mode, least, skips):
    random, words = np.random.default_rng(0), texts(["a", "b", "a\0", "", "é", "unknown"])
    pools = [np.unique(random.integers(5, size=(4 * n, n)), axis=0) for n in (1, 2, 3)]
    count = sum(map(len, pools))
    model = parse("(string[n, m] x) => (y) {}")
    model.graph.node.append(
        helper.make_node(
            "TfIdfVectorizer",
            ["x"],
            ["y"],
            mode=mode,
            min_gram_length=least,
            max_gram_length=3,
            max_skip_count=skips,
            pool_strings=[word for pool in pools for word in words[pool.ravel()]],
            ngram_counts=[0, pools[0].size, pools[0].size + pools[1].size],
            ngram_indexes=random.permutation(count).tolist(),
            weights=(random.integers(1, 9, count) / 4).tolist(),
        )
    )
    agrees(model, *({"x": random.choice(words, shape)} for shape in [(3, 17), (1, 1), (2, 2), (2, 0)]))
