"""A whole model on Moiety's kernels, beside the same model in transformers."""

import math
import multiprocessing
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from moiety.bench.cases import one_of
from moiety.bench.machine import limit_seconds, peer_dtype
from moiety.bench.report import OURS, Row
from moiety.bench.timing import race
from moiety.hf.context import context_length
from moiety.hf.loading import Checkpoint
from moiety.hf.peers import IMPLEMENTATIONS, weights_per_token

NEW_TOKENS = 32
PERPLEXITY_CHUNKS = 12
_LOSS_TOLERANCE = 0.02  # in nats a token: routes flip near ties, so logits cannot be compared one by one
_SAMPLE = (
    "A ferry leaves the north pier every hour, and the crossing takes forty minutes in calm weather. In winter the "
    "harbour master may close the route, so most islanders keep a week of food at home. "
)


def measure_model(
    name: str,
    prompts: Sequence[int] = (512,),
    works: Sequence[str] = (),
    text: str | None = None,
    dtype: str | None = None,
    device: str = "cpu",
    seconds: float = 1.0,
) -> Iterator[Row]:
    """Rows for a prompt, for generation and, if asked, for training. With a text, the first has perplexities."""
    training = "training" in [one_of("work", work, ["forward", "training"]) for work in works]
    ours = Checkpoint(name, dtype, device)
    for tokens in prompts:
        yield from _measure(ours, tokens, text, training, seconds)


def _measure(ours: Checkpoint, tokens: int, text: str | None, training: bool, seconds: float) -> Iterator[Row]:
    chunks = _chunks(ours, text, tokens)
    # Each in a process of its own, before this one holds any weights.
    peaks = {contender: _in_new_process(ours, contender, chunks[:1]) for contender in (OURS, *IMPLEMENTATIONS)}
    model = ours.load_model()
    stock = Checkpoint(ours.name, peer_dtype(model.dtype, ours.device), ours.device).load_stock_model()
    prompt = chunks[:1].to(ours.device)

    def run(work: Callable[[Any, Tensor], Any], ids: Tensor, contender: str, _: int = 0) -> Any:
        if contender != OURS:
            stock.set_experts_implementation(contender)
        return work(model if contender == OURS else stock, ids)

    losses = {who: run(_loss, chunks.to(ours.device), who) for who in peaks}
    if any(abs(loss - losses[OURS]) > _LOSS_TOLERANCE for loss in losses.values()):
        raise AssertionError(f"the losses differ: {losses}")

    def row(work: str, function: Callable[[Any, Tensor], Any], ids: Tensor, count: int, names: list[str]) -> Row:
        runs = {who: partial(run, function, ids, who) for who in names}
        runs[OURS](0)
        body, head, everything = weights_per_token(model)
        flops, weights = {
            "prompt": (2 * (count * body + head), everything),
            "generation": (2 * count * (body + head), count * (body + head)),
            "training": (6 * count * (body + head), 3 * everything),
        }[work]
        limit = limit_seconds(flops, weights * model.dtype.itemsize, model.dtype, ours.device)
        return Row({"work": work, "tokens": count}, race(runs, ours.device, seconds), limit, flops, tokens=count)

    perplexities = {who: math.exp(loss) for who, loss in losses.items()} if text else {}
    yield row("prompt", partial(_generate, count=1), prompt, tokens, list(peaks))._replace(
        peak_bytes=peaks, perplexity=perplexities
    )
    yield row("generation", partial(_generate, count=NEW_TOKENS), prompt[:, :1], NEW_TOKENS, list(peaks))
    if training:
        yield row("training", _train, prompt, tokens, [OURS, "grouped_mm"])._replace(notes={"eager": "too slow"})


def _chunks(checkpoint: Checkpoint, text: str | None, tokens: int) -> Tensor:
    """[chunks, tokens]"""
    if checkpoint.config.is_encoder_decoder:
        raise ValueError(f"{checkpoint.name} is an encoder-decoder model; only decoders can be timed whole")
    if tokens < 2:
        raise ValueError(f"tokens must be at least 2 for a model; got {tokens}")
    if tokens >= (context := context_length(checkpoint.config) or tokens + 1):
        raise ValueError(f"tokens must be fewer than the model's context of {context}; got {tokens}")
    wanted = tokens * (1 if text is None else PERPLEXITY_CHUNKS)
    text = _SAMPLE * (tokens // 20 + 1) if text is None else text[: 16 * wanted]
    ids = checkpoint.load_tokenizer()(text, return_tensors="pt", verbose=False).input_ids[0, :wanted]
    if len(ids) < tokens:
        raise ValueError(f"the text has {len(ids)} tokens, fewer than the prompt's {tokens}")
    return ids[: len(ids) // tokens * tokens].view(-1, tokens)


@torch.no_grad()
def _loss(model: Any, chunks: Tensor) -> float:
    return sum(_chunk_loss(model, chunk[None]).item() for chunk in chunks) / len(chunks)


def _chunk_loss(model: Any, ids: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(model(ids, use_cache=False).logits[0, :-1].float(), ids[0, 1:])


def _generate(model: Any, ids: Tensor, count: int) -> None:
    model.generate(
        ids, attention_mask=torch.ones_like(ids), min_new_tokens=count, max_new_tokens=count, do_sample=False
    )


def _train(model: Any, ids: Tensor) -> None:
    _chunk_loss(model, ids).backward()
    model.zero_grad()


def _in_new_process(checkpoint: Checkpoint, contender: str, prompt: Tensor) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        settings = (checkpoint.name, checkpoint.dtype, checkpoint.device)
        return pool.submit(_peak_memory, settings, contender, prompt.tolist()).result()


def _peak_memory(settings: tuple[Any, ...], contender: str, prompt: list[list[int]]) -> int:
    """Of loading the model and answering the prompt, with every contender in the same dtype."""
    checkpoint, process, finished, sizes = Checkpoint(*settings), psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not finished.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    model = checkpoint.load_model() if contender == OURS else checkpoint.load_stock_model()
    if contender != OURS:
        model.set_experts_implementation(contender)
    _generate(model, torch.tensor(prompt, device=checkpoint.device), 4)
    finished.set()
    return torch.cuda.max_memory_allocated(checkpoint.device) if checkpoint.device.type == "cuda" else max(sizes)
