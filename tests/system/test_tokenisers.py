"""The settings of a Hugging Face tokeniser that would change a stream from run to run."""

import numpy as np
import pytest
import tokenizers

import towerfeed
from tests import logged, streams
from towerfeed_protos.functions.summaries import summary

PIECES = {"a": 0, "b": 1, "ab": 2}
TEXTS = towerfeed.range(100).map(lambda n: b"ab" * (1 if n % 25 == 24 else 9), numpy=True)


def bpe(**settings):
    return tokenizers.Tokenizer(tokenizers.models.BPE(PIECES, [("a", "b")], **settings))


def unigram(**settings):
    return tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in PIECES], 0, **settings))


def each(tokeniser):
    return lambda text: np.array(tokeniser.encode(text.decode()).ids)


def together(tokeniser):
    return lambda texts: [one.ids for one in tokeniser.encode_batch([text.decode() for text in texts])]


def warnings_of(service, pipeline, caplog):
    assert len(list(service.feed(pipeline.padded_batch(50), _chunk_records=10))) == 2
    return logged.warnings(caplog)


SAMPLER = unigram(alpha=0.3)


def sample(text):
    return each(SAMPLER)(text)


def by_model(model):
    return lambda text: np.array([token.id for token in model.tokenize(text.decode())])


def with_special_token(as_text):
    tokeniser = bpe()
    tokeniser.add_special_tokens(["bab"])
    tokeniser.encode_special_tokens = as_text
    return tokeniser


def test_a_tokeniser_that_reads_special_tokens_as_text_does_so_on_the_workers_and_in_a_cache(in_process, numbers):
    seen = []
    for as_text in (False, True):
        encode = each(with_special_token(as_text))
        pipeline = streams.ids(numbers(4)).map(lambda _, encode=encode: encode(b"abab"), numpy=True).cache().batch(4)
        (batch,) = in_process.feed(pipeline)
        seen.append(batch.data[0].tolist())
    assert seen == [[0, 3], [2, 2]]


def test_a_switch_that_is_turned_on_later_counts_as_a_change():
    assert summary(unigram(alpha=0.3)) != summary(unigram())
    assert summary(with_special_token(True)) != summary(with_special_token(False))


@pytest.mark.parametrize(
    "function",
    [
        each(bpe(dropout=0.3)),
        sample,
        each(unigram(alpha=0.3)),
        by_model(bpe(dropout=0.3).model),
        by_model(unigram(alpha=0.3).model),
    ],
)
def test_subword_sampling_is_warned_of(in_process, caplog, function):
    (warning,) = warnings_of(in_process, TEXTS.map(function, numpy=True), caplog)
    assert "subword dropout or sampling" in warning and "cannot be reproduced" in warning


def test_so_it_is_in_map_rows(in_process, caplog):
    (warning,) = warnings_of(in_process, TEXTS.map_rows(together(bpe(dropout=0.3)), numpy=True), caplog)
    assert "subword dropout or sampling" in warning and "in a map" not in warning


def test_so_it_is_in_a_py_func(tf, in_process, caplog):
    encode = each(bpe(dropout=0.3))
    pipeline = TEXTS.map(lambda text: tf.numpy_function(encode, [text], tf.int64))
    (warning,) = warnings_of(in_process, pipeline, caplog)
    assert "subword dropout or sampling" in warning


def test_a_cache_refuses_it(in_process, numbers):
    encode = each(bpe(dropout=0.3))
    pipeline = streams.ids(numbers(4)).map(lambda _: encode(b"abab"), numpy=True).cache().padded_batch(4)
    with pytest.raises(towerfeed.PipelineError, match="subword dropout or sampling"):
        list(in_process.feed(pipeline))


def test_padding_to_the_longest_is_warned_of_though_the_first_texts_are_all_truncated(in_process, caplog):
    (tokeniser := bpe()).enable_truncation(3)
    tokeniser.enable_padding()
    (warning,) = warnings_of(in_process, TEXTS.map_rows(together(tokeniser), numpy=True), caplog)
    assert "pads to the longest text" in warning and "Turn its padding off" in warning


@pytest.mark.parametrize(("padding", "warnings"), [(True, 1), ("max_length", 0), (False, 0)])
def test_with_transformers_the_calls_own_padding_counts(in_process, caplog, padding, warnings):
    import transformers

    (saved := bpe()).enable_padding()
    tokeniser = transformers.PreTrainedTokenizerFast(tokenizer_object=saved, pad_token="a")

    def tokenise(texts):
        return tokeniser([text.decode() for text in texts], padding=padding, truncation=True, max_length=3)["input_ids"]

    assert len(warnings_of(in_process, TEXTS.map_rows(tokenise, numpy=True), caplog)) == warnings


@pytest.mark.parametrize("tokeniser", [bpe(), bpe(dropout=0.0), unigram()])
def test_a_plain_tokeniser_draws_no_warning(in_process, caplog, tokeniser):
    assert warnings_of(in_process, TEXTS.map_rows(together(tokeniser), numpy=True), caplog) == []
