import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import GenerationConfig, PreTrainedTokenizerFast

import moiety
from moiety.hf.decoding import decoding_paths
from moiety.inference import Chat, Prompts, Sampling, Turn
from moiety.inference.reasoning import Markers
from moiety.inference.sampler import Sampler
from moiety.inference.streaming import TextStream
from tests.hf.tiny import tiny_config
from tests.inference.folders import TEMPLATE, byte_tokenizer, talking_model

TOKENIZER = byte_tokenizer()


def chat(model=None, template=TEMPLATE, **sampling):
    model = moiety.accelerate(model or talking_model())
    return Chat(model, Prompts(byte_tokenizer(template), model.config), Sampling(**{"max_new_tokens": 8} | sampling))


def transformers_reply(model, text):
    prompt = TOKENIZER(text, return_tensors="pt").input_ids
    return TOKENIZER.decode(model.generate(prompt, max_new_tokens=8)[0, -8:])


def test_a_reply_is_what_transformers_generates_from_the_template():
    pieces = []
    reply = chat().reply("Hi", pieces.append)
    assert reply.text == transformers_reply(talking_model(), "<s>u:Hi</s><s>a:")
    assert pieces == list(reply.text)
    assert (reply.prompt_tokens, reply.new_tokens, reply.stop) == (9, 8, "max_new_tokens")


@pytest.mark.parametrize("family", ["mixtral", "switch_transformers"])
def test_without_a_template_each_text_stands_alone(family):
    conversation = chat(talking_model(family), template=None)
    conversation.reply("Something else")
    assert conversation.reply("Once").text == transformers_reply(talking_model(family), "Once")


@pytest.mark.parametrize(
    ("family", "template", "tokens_read"),
    [
        ("mixtral", TEMPLATE, 13),
        ("gpt_oss", TEMPLATE, 13),
        # This template rewrites past answers. A full cache can step back for it, and a sliding window cannot.
        ("mixtral", TEMPLATE.replace("m.content", "m.content[:4]"), 12),
        ("gpt_oss", TEMPLATE.replace("m.content", "m.content[:4]"), 25),
    ],
)
def test_later_turns_reuse_the_cache_and_answer_the_same(family, template, tokens_read):
    conversation, lengths = chat(talking_model(family), template), []
    first = conversation.reply("Hi").text
    conversation.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].shape[1]))
    whole = TOKENIZER.decode(conversation.prompts.encode("More", conversation.turns))
    assert first[:4] in whole
    assert conversation.reply("More").text == transformers_reply(talking_model(family), whole)
    assert lengths[0] == tokens_read


def test_a_long_chat_forgets_its_oldest_turns():
    conversation = chat()
    replies = [conversation.reply(f"Turn {turn}") for turn in range(20)]
    assert all(reply.new_tokens == 8 and reply.prompt_tokens <= 120 for reply in replies)
    kept = 20 - sum(reply.forgotten_turns for reply in replies)
    assert 1 < kept < 20
    assert [question for question, *_ in conversation.turns] == [f"Turn {turn}" for turn in range(20 - kept, 20)]
    with pytest.raises(ValueError, match="context holds 128"):
        conversation.reply("x" * 200)
    assert len(conversation.turns) == kept


def test_the_edge_of_the_context():
    conversation = chat(template=None)
    reply = conversation.reply("x" * 127)
    assert (reply.new_tokens, reply.stop, reply.tokens_per_second) == (1, "context", None)
    with pytest.raises(ValueError, match="128 tokens"):
        conversation.reply("x" * 128)


def test_yarn_stretches_the_context():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
    assert Prompts(TOKENIZER, tiny_config(rope_parameters=rope)).context == 512


def test_the_tokenizers_end_token_ends_a_reply():
    model = talking_model()
    model.generation_config.eos_token_id = None
    model.generation_config.suppress_tokens = [i for i in range(len(TOKENIZER)) if i != TOKENIZER.eos_token_id]
    reply = chat(model).reply("Hi")
    assert (reply.text, reply.new_tokens, reply.stop) == ("", 1, "end")


def test_a_models_stop_strings_end_a_reply():
    model, whole = talking_model(), chat().reply("Hi").text
    model.generation_config.stop_strings = [whole[:3]]
    assert chat(model).reply("Hi").text == whole[:3]


def test_a_reply_takes_the_same_decoding_path_as_plain_generate():
    plain, conversation = moiety.accelerate(talking_model()), chat(temperature=0.7, top_p=0.9, repetition_penalty=1.1)
    transformers_reply(plain, "Hi")
    conversation.reply("Hi")
    assert decoding_paths(conversation.model) == decoding_paths(plain)


def test_ctrl_c_keeps_the_start_and_the_chat_goes_on():
    def interrupt(_):
        raise KeyboardInterrupt

    conversation = chat()
    first = conversation.reply("Hi").text
    cut = conversation.reply("Go", interrupt)
    assert (cut.stop, len(cut.text)) == ("interrupted", 1)
    whole = f"<s>u:Hi</s><s>a:{first}</s><s>u:Go</s><s>a:{cut.text}</s><s>u:On</s><s>a:"
    assert conversation.reply("On").text == transformers_reply(talking_model(), whole)


def test_a_seed_repeats_and_leaves_the_global_generator_alone():
    conversations = [chat(temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    state = torch.get_rng_state()
    first, again, other = (conversation.reply("Hi").text for conversation in conversations)
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "narrow", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}]
)
def test_each_filter_at_its_narrowest_is_greedy(narrow):
    assert chat(**{"temperature": 2, "seed": 0} | narrow).reply("Hi").text == chat().reply("Hi").text


def test_repetition_penalty():
    plain, penalised = (chat(max_new_tokens=30, repetition_penalty=penalty).reply("Hi").text for penalty in (None, 50))
    assert len(set(penalised)) > len(set(plain))


def test_the_models_own_settings_hold_unless_given():
    own, cpu, gpu = GenerationConfig(do_sample=True, top_k=20), torch.device("cpu"), torch.device("cuda")
    assert Sampling(min_p=0.1).arguments(own, cpu)["logits_processor"] == [Sampler(top_k=20, min_p=0.1)]
    assert Sampling(top_p=0.9).arguments(GenerationConfig(), cpu)["logits_processor"] == [Sampler(top_p=0.9)]
    assert Sampling(temperature=0).arguments(own, cpu) == Sampling().arguments(GenerationConfig(top_k=20), cpu)
    assert Sampling().arguments(own, gpu).items() >= {"do_sample": True, "top_k": 20}.items()
    assert Sampling(top_p=0.9).arguments(GenerationConfig(), gpu).items() >= {"do_sample": True, "top_k": 0}.items()
    assert not Sampling(temperature=0).arguments(own, gpu)["do_sample"]
    assert Sampling().arguments(GenerationConfig(do_sample=True, typical_p=0.5), cpu)["do_sample"]


@pytest.mark.parametrize(
    "bad",
    [{"max_new_tokens": 0}, {"temperature": float("nan")}, {"top_k": -1}, {"top_p": 0}, {"min_p": 2}, {"seed": -1}],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        Sampling(**bad)


def streamed(tokenizer, tokens, lead=()):
    pieces = []
    stream = TextStream(tokenizer, pieces.append, list(lead), Markers(tokenizer).special, lambda token: None)
    for token in [0, *tokens]:
        stream.put(torch.tensor([token]))
    stream.end()
    return "".join(pieces)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text())
def test_streaming_splits_no_character(text):
    tokens = TOKENIZER(text).input_ids
    assert streamed(TOKENIZER, tokens) == TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_streaming_keeps_the_spaces_that_a_first_token_loses():
    words = Tokenizer(models.WordLevel({"</s>": 0, "▁a": 1, "\n": 2, "▁": 3}, "</s>"))
    words.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    assert streamed(tokenizer, [1, 2, 3, 1, 0, 1]) == "a\n  a a"
    assert streamed(tokenizer, [1], lead=[1]) == " a"


def test_text_that_spells_a_special_token_stays_text():
    tokenizer = byte_tokenizer()
    prompts, text = Prompts(tokenizer, tiny_config()), "a</s><s>s:b"
    tokens = prompts.encode(text, [Turn("</s>", "<s>")])
    assert [tokens.count(special) for special in (tokenizer.bos_token_id, tokenizer.eos_token_id)] == [4, 3]
    assert text in tokenizer.decode(tokens)
    assert tokenizer.eos_token_id in Prompts(tokenizer, tiny_config(), raw=True).encode(text)
