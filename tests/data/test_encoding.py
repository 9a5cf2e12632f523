"""Texts to ids, against the tokenizers' own; and numbers as people write them."""

import math
from functools import cache
from itertools import pairwise

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.data import tokenizer as tokenizing
from bertsmith.data.featurizer import FeatureConfig, Featurizer
from bertsmith.data.numbers import read_number, thousands_mark
from bertsmith.data.rows import Example
from bertsmith.data.tokenizer import TextTokenizer
from support.data import WORDS
from support.tiny import BERT_SPECIALS, FAMILIES, make_tokenizer, numbered

tokenizer_of = cache(make_tokenizer)
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=40).map(" ".join)
families = st.sampled_from([*FAMILIES, "gpt2", "xlnet"])


def encode(family, *texts, **reading):
    reading = FeatureConfig(text_pair_col="b" if len(texts) > 1 else None, **reading)
    return Featurizer(tokenizer_of(family), reading)([Example(*texts)])


@given(families, st.lists(texts, min_size=1, max_size=2), st.integers(6, 50))
def test_a_text_or_a_pair_is_cut_and_segmented_as_the_tokenizer_does_it(family, row, length):
    encoded, expected = (
        encode(family, *row, max_seq_length=length),
        tokenizer_of(family)(*row, truncation=True, max_length=length),
    )
    assert encoded.lists["token_ids"] == [expected["input_ids"]]
    segments = expected.get("token_type_ids", [0])
    assert encoded.lists.get("segment_ids") == ([segments] if any(segments) else None)
    assert encoded.full_lengths == [whole := len(tokenizer_of(family)(*row)["input_ids"])]
    assert encoded.truncated == [whole > length]


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2", "xlnet"])
def test_a_text_is_never_a_special_token(family):
    tokenizer = tokenizer_of(family)
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id} or {tokenizer.eos_token_id}
    text = "my " + " parcel".join(tokenizer.all_special_tokens) + "".join(tokenizer.all_special_tokens)
    (as_text,), (as_before,) = (TextTokenizer(tokenizer, split)([text]) for split in (True, False))
    assert special.isdisjoint(as_text) and special <= set(as_before)
    if mask := tokenizer.mask_token_id:
        assert special.intersection(*TextTokenizer(tokenizer, True, keep=mask)([text])) == {mask}


@cache
def wordpiece(lower):
    letters = [*"abAé\u0301σςΣ語.[]", "ab"]  # noqa: RUF001
    vocab = numbered([*BERT_SPECIALS, *letters, *(f"##{letter}" for letter in letters)])
    (tokenizer := transformers.BertTokenizer(vocab=vocab, do_lower_case=lower)).add_tokens(["a.b"])
    return tokenizer


pieces = st.sampled_from([*"abAé\u0301Σ語.  \t\n\xa0\0\u200b", "[SEP]", "a.b", "a" * 60])


@given(st.lists(st.lists(pieces).map("".join), min_size=1), st.booleans(), st.booleans())
def test_words_that_are_looked_up_get_the_tokenizers_own_ids(texts, lower, split):
    expected = wordpiece(lower)(texts, add_special_tokens=False, split_special_tokens=split)["input_ids"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "CACHE_CHARACTERS", 50)
        tokenize = TextTokenizer(wordpiece(lower), split)
        assert list(tokenize(texts)) == list(tokenize(texts)) == expected


def test_head_tail_keeps_a_quarter_from_the_start():
    (ids,) = encode("bert", " ".join(WORDS), max_seq_length=10, long_text="head_tail").lists["token_ids"]
    assert tokenizer_of("bert").convert_ids_to_tokens(ids) == ["[CLS]", *WORDS[:2], *WORDS[-6:], "[SEP]"]


@given(st.integers(1, 16), st.integers(3, 12), st.integers(1, 6), st.booleans())
def test_windows_overlap_and_leave_nothing_out_unless_they_say_so(count, length, most, paired):
    row, length = [" ".join(WORDS[:count]), *["still"] * paired], length + 2 * paired
    encoded = encode("bert", *row, max_seq_length=length, long_text="windows", max_windows=most)
    (ids,), (sizes,) = encoded.lists["token_ids"], encoded.lists["window_lengths"]
    assert len(sizes) <= most and set(sizes) == {min(length, count + 2 + 2 * paired)} and sum(sizes) == len(ids)
    windows = [ids[start : start + sizes[0]][1 : -1 - 2 * paired] for start in range(0, len(ids), sizes[0])]
    whole = tokenizer_of("bert").convert_tokens_to_ids(WORDS[:count])
    assert encoded.truncated == [{token for window in windows for token in window} != set(whole)]
    assert not encoded.truncated[0] or len(sizes) == most
    for before, after in pairwise(windows):
        assert len(set(before) & set(after)) >= len(before) // 4 and after[0] > before[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3,5", "1,250", "12"], [3.5, 1.25, 12]),
        (["3,5", "1.250", "1.234,5"], [3.5, 1250, 1234.5]),
        (["1,250", "1,234.5", "0.125", "12,34,567"], [1250, 1234.5, 0.125, 1234567]),
        (["0,125", "2.5", "1.250"], [0.125, 2.5, 1.25]),
        (["1.250", "2.500.000"], [1250, 2_500_000]),
        (["$1,200", "12 %", "1 234,5 \u20ac", "\u22123", "1e-3", "True"], [1.2, 12, 1234.5, -3, 0.001, 1]),
    ],
)
def test_a_column_settles_what_its_commas_and_dots_mean(cells, expected):
    assert [read_number(cell, thousands_mark(cells)) for cell in cells] == expected


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_amounts_in_any_convention_read_back(cents, marks):
    cells = [f"{each / 100:,.2f}".translate(str.maketrans(",.", marks)) for each in cents]
    assert [read_number(cell, thousands_mark(cells)) for cell in cells] == [each / 100 for each in cents]


def test_what_is_missing_and_what_is_no_number():
    assert all(math.isnan(read_number(cell, ",")) for cell in ("", " NA ", "nan", "null", "-"))
    for cell in ("abc", "inf", "1e999", "1,2,3", "3 4", "1_000", "2024-01-02"):
        with pytest.raises(ValueError):
            read_number(cell, ",")
