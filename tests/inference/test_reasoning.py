import pytest
from hypothesis import given
from hypothesis import strategies as st

from moiety.inference import Chat, Prompts, Sampling
from moiety.inference.reasoning import Markers, Splitter
from tests.hf.tiny import tiny_model
from tests.inference.folders import TEMPLATE, byte_tokenizer, recite

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
MARKERS = Markers(byte_tokenizer())


def make_tokenizer(template=TEMPLATE, think="spelled"):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(HARMONY, special_tokens=True)
    if think != "spelled":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=think == "special")
    return tokenizer


def chat(said, tokenizer=None, raw=False, **sampling):
    """A model that replies with `said`. What stands between two backticks is spelled in ordinary tokens."""
    tokenizer = tokenizer or make_tokenizer()
    parts = enumerate(f"{said}</s>".split("`"))
    tokens = [
        token for index, part in parts for token in tokenizer(part, split_special_tokens=index % 2 == 1).input_ids
    ]
    model = recite(tiny_model(vocab_size=len(tokenizer), max_position_embeddings=1024), tokens)
    return Chat(model, Prompts(tokenizer, model.config, raw=raw), Sampling(**sampling))


def parts(conversation):
    answer, reasoning = [], []
    reply = conversation.reply("Hi", answer.append, reasoning.append)
    assert (reply.reasoning, reply.text) == ("".join(reasoning), "".join(answer))
    return reply.reasoning, reply.text


@pytest.mark.parametrize("think", ["spelled", "added", "special"])
@pytest.mark.parametrize(
    ("prompt_end", "said", "expected"),
    [
        ("", "\n<think>\na </b é\n</think>\n\nYes", ("a </b é", "Yes")),
        ("<think>\n", "Hm.</think> <think> is a tag", ("Hm.", "<think> is a tag")),
        ("<think>\n\n</think>\n\n", "<think> is a tag", ("", "<think> is a tag")),
        ("", " Use <think>a</think> b", ("", " Use <think>a</think> b")),
        ("", "<think></think>Yes", ("", "Yes")),
        ("", "<thi", ("", "<thi")),
    ],
)
def test_think_blocks(think, prompt_end, said, expected):
    assert parts(chat(said, make_tokenizer(TEMPLATE + prompt_end, think))) == expected


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (f"{ANALYSIS}The final one.{NEXT}<|channel|>final<|message|>Yes", ("The final one.", "Yes")),
        ("<|channel|>final <|constrain|>json<|message|>{}<|end|>", ("", "{}")),
        (f"{ANALYSIS}A{NEXT}<|channel|>commentary<|message|>B{NEXT}<|channel|>final<|message|>C", ("A\n\nB", "C")),
        (f"{ANALYSIS}`<|end|>`?{NEXT}<|channel|>final<|message|>`<|end|>`!", ("<|end|>?", "<|end|>!")),
        (f"{ANALYSIS}A{NEXT}<|channel|>commentary to=functions.final<|message|>B", ("A\n\nB", "")),
    ],
)
def test_harmony_channels(said, expected):
    assert parts(chat(said)) == expected


@given(st.lists(st.integers(0, 40)))
def test_any_cuts_give_the_same_parts(cuts):
    text, cuts = " ◁think▷ a ◁/th b ◁/think▷\n c ◁/think▷ ", sorted(cuts)
    splitter = Splitter(MARKERS, "", lambda piece: None, lambda piece: None)
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        splitter.add_text(text[start:stop])
    splitter.end()
    assert (splitter.reasoning, splitter.answer) == ("a ◁/th b", "c ◁/think▷ ")


def test_a_checkpoints_own_markers():
    tokenizer = make_tokenizer()
    tokenizer.response_template = {"fields": {"reasoning_content": {"open": "{{\n", "close": "}}"}}}
    assert parts(chat("{{\nA}}B", tokenizer)) == ("A", "B")


def test_raw_text_is_all_answer():
    assert parts(chat("<think>A</think>B", raw=True)) == ("", "<think>A</think>B")


@pytest.mark.parametrize(("limit", "expected"), [(12, ("ABC</", "", True)), (19, ("ABC", "D", False))])
def test_the_limit_inside_reasoning(limit, expected):
    reply = chat("<think>ABC</think>DE", max_new_tokens=limit).reply("Hi")
    assert (reply.reasoning, reply.text, reply.stopped_in_reasoning, reply.stop) == (*expected, "max_new_tokens")


def test_a_reasoning_model_gets_a_longer_reply(monkeypatch):
    monkeypatch.setattr("moiety.inference.sampling._LONGEST", 4)
    templates = (TEMPLATE, TEMPLATE + "{# </think> #}")
    assert [chat("Longer", make_tokenizer(each)).reply("Hi").text for each in templates] == ["Long", "Longer"]


@pytest.mark.parametrize(("field", "fed"), [("other", "a:B"), ("reasoning_content", "a:AB"), ("thinking", "a:AB")])
def test_earlier_reasoning_is_fed_back_only_where_the_template_asks(field, fed):
    tokenizer = make_tokenizer(TEMPLATE.replace("{{ m.content", f"{{{{ m.{field} }}}}{{{{ m.content"))
    conversation = chat("<think>A</think>B", tokenizer)
    conversation.reply("Hi")
    prompt = tokenizer.decode(conversation.prompts.encode("On", conversation.turns))
    assert prompt == f"<s>u:Hi</s><s>{fed}</s><s>u:On</s><s>a:"
