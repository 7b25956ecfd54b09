"""Tiny checkpoints with a tokenizer that has one token for each byte."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.hf.tiny import tiny_model

TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}<s>a:"
VOCABULARY = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]


def byte_tokenizer(template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def talking_model(family="mixtral", **changes):
    """It says only letters, which read back as the same tokens, and so never ends a reply by itself."""
    model = tiny_model(family, vocab_size=len(VOCABULARY), **changes)
    return only_letters(model)


def only_letters(model):
    others = [index for index, token in enumerate(VOCABULARY) if not (token.isascii() and token.isalpha())]
    model.generation_config.suppress_tokens = others
    model.generation_config._from_model_config = False
    return model


def save(folder, model, template=TEMPLATE):
    model.save_pretrained(folder)
    byte_tokenizer(template).save_pretrained(folder)
    return str(folder)


def recite(model, tokens):
    """Make every reply these tokens."""
    said = 0

    def hook(_, args, kwargs, output):
        nonlocal said
        said = 0 if kwargs["input_ids"].shape[1] > 1 else said + 1
        output.logits = torch.nn.functional.one_hot(torch.tensor([[tokens[said]]]), output.logits.shape[-1]).float()

    model.generation_config.suppress_tokens = None
    model.register_forward_hook(hook, with_kwargs=True)
    return model
