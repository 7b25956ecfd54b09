import math
import random
from itertools import repeat

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import moiety
from moiety.inference import check_same_tokens, evaluate, text_chunks
from tests.hf.tiny import TOKENS, tiny_config, tiny_model
from tests.inference.folders import byte_tokenizer

CHUNKS = [TOKENS[0], TOKENS[1, :4]]


@pytest.fixture(autouse=True)
def three_positions_at_once(monkeypatch):
    monkeypatch.setattr("moiety.inference.evaluation._LOGITS_AT_ONCE", 3 * 64)


@torch.no_grad()
def log_probabilities(model):
    return torch.cat([model(chunk[None]).logits[0, :-1] for chunk in CHUNKS]).double().log_softmax(1)


def losses(model):
    return -log_probabilities(model).gather(1, torch.cat([chunk[1:, None] for chunk in CHUNKS]))


def assert_estimates(estimate, values, exp=False):
    mean, error = float(values.double().mean()), float(values.double().std()) / len(values) ** 0.5
    expected = (math.exp(mean), math.exp(mean) * error) if exp else (mean, error)
    assert (estimate.value, estimate.error) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mixtral", {}), ("granitemoe", {"logits_scaling": 6.0}), ("llama4_text", {}), ("gpt_oss", {}), ("dbrx", {})],
)
def test_the_loss_is_that_of_transformers(family, changes):
    model = tiny_model(family, **changes)
    with torch.no_grad():
        total = sum(float(model(chunk[None], labels=chunk[None]).loss) * (len(chunk) - 1) for chunk in CHUNKS)
    expected, result = losses(model), evaluate(moiety.accelerate(model), CHUNKS)
    assert (result.chunks, result.tokens, result.against) == (2, 13, None)
    assert result.loss.value == pytest.approx(total / 13, rel=1e-5)
    assert_estimates(result.perplexity, expected, exp=True)


def test_two_models():
    model, other = tiny_model(), tiny_model()
    other.model.norm.weight.data[::2] *= 3
    own, theirs, result = log_probabilities(model), log_probabilities(other), evaluate(model, CHUNKS, other).against
    assert_estimates(result.perplexity, losses(other), exp=True)
    assert_estimates(result.perplexity_ratio, losses(model) - losses(other), exp=True)
    assert_estimates(result.kl_divergence, (theirs.exp() * (theirs - own)).sum(1))
    assert_estimates(result.top1_agreement, own.argmax(1) == theirs.argmax(1))
    assert 0 < result.top1_agreement.value < 1


def test_a_padded_head_changes_nothing():
    model, padded = tiny_model(), tiny_model()
    padded.lm_head.register_forward_hook(lambda *call: torch.nn.functional.pad(call[2], (0, 8), value=-torch.inf))
    for pair in ((model, padded), (padded, model), (padded, padded)):
        result = evaluate(pair[0], CHUNKS, pair[1]).against
        assert (result.kl_divergence.value, result.top1_agreement.value) == pytest.approx((0, 1), abs=1e-6)


def test_layers_run_once_the_head_in_slices_and_the_model_is_left_as_it_was():
    model, calls = tiny_model(attention_dropout=0.5), []
    expected = evaluate(model, CHUNKS[:1])
    for module in (model.model.layers[0], model.lm_head):
        module.register_forward_hook(lambda _, args, __: calls.append(args[0].shape[1]))
    model.train().model.norm.eval()
    assert evaluate(model, CHUNKS[:1]) == expected
    assert calls == [11, 3, 3, 3, 1]
    assert model.training and not model.model.norm.training
    assert "forward" not in vars(model.model) and model(TOKENS).logits.shape[1] == 11


@pytest.mark.parametrize(("chunks", "words"), [([], "no chunks"), ([[3]], "two tokens"), ([[3, 64]], "only 64")])
def test_bad_chunks(chunks, words):
    with pytest.raises(ValueError, match=words):
        evaluate(tiny_model(), chunks)


def with_markers(tokenizer):
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "text", "expected"),
    [
        (byte_tokenizer(), "abcdef", ["abcd", "ef"]),
        (byte_tokenizer(), "abcde", ["abcd"]),
        (byte_tokenizer(), "<s>abc", ["<s>a", "bc"]),
        (with_markers(byte_tokenizer()), "abcd", ["<s>abc", "<s>d"]),
    ],
)
def test_chunks(tokenizer, text, expected):
    assert tokenizer.batch_decode(list(text_chunks(text, tokenizer, tiny_config(), 4))) == expected


@pytest.mark.parametrize("splits_words", [True, False])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(splits_words):
    words = random.Random(0).choices(["the ", "then", "港", "\n\n", "    ", "12", ". ", "ferry "], k=9000)
    text = "".join(words[:5000]) + "1" * 20000 + " " * 9000 + "".join(words[5000:])
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=splits_words)
    backend.train_from_iterator([*words, "111", "then. the ferry"], trainers.BpeTrainer(show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    pieces = (text[start : start + 3001] for start in range(0, len(text), 3001))
    (tokens,) = text_chunks(pieces, tokenizer, tiny_config(max_position_embeddings=10**6), 10**6)
    assert tokens == tokenizer(text).input_ids


def test_an_endless_text_is_read_only_as_far_as_needed():
    pieces = repeat("word " * 200, 10**4)
    assert [len(chunk) for chunk in text_chunks(pieces, byte_tokenizer(), tiny_config(), limit=2)] == [128, 128]
    assert len(list(pieces)) > 10**4 - 20


def test_tokenizers_may_differ_in_added_tokens_only():
    chatty, lower = byte_tokenizer(), byte_tokenizer()
    chatty.add_tokens(["<think>"])
    check_same_tokens(byte_tokenizer(), chatty)
    lower.backend_tokenizer.normalizer = normalizers.Lowercase()
    for other in (lower, with_markers(byte_tokenizer())):
        with pytest.raises(ValueError, match="different tokenizers"):
            check_same_tokens(byte_tokenizer(), other)
