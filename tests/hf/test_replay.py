"""Statistics, recording and replay, through whole transformers models."""

import copy
import pickle
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, StaticCache

import moiety
from tests.hf.families import router_of, whole_model
from tests.hf.test_experts import SOURCES
from tests.hf.tiny import TOKENS, tiny_model

FAMILIES = ["mixtral", "granitemoe", "deepseek_v3", "gpt_oss", "llama4_text"]
MASK = (torch.arange(11) >= torch.tensor([[0], [4]])).long()  # left padding


def accelerated(family="mixtral", **changes):
    return moiety.accelerate(tiny_model(family, **changes))


def routers(model):
    return [router for module in model.modules() if "experts" in module._modules and (router := router_of(module))]


def shake_routers(model):
    generator = torch.Generator().manual_seed(3)
    for router in routers(model):
        router.weight.data = 0.15 * torch.randn(router.weight.shape, generator=generator)


def run(model, tokens, mask):
    return model(input_ids=tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), use_cache=False)


def recorded(model, tokens=TOKENS, mask=MASK):
    with torch.no_grad(), moiety.record_routes(model) as trace:
        run(model, tokens, mask)
    return trace


def routes(trace):
    return [(layer.lengths.tolist(), layer.expert_ids.sort().values.tolist()) for layer in trace.layers]


def rollout(model, **options):
    """The trace, the tokens that went through the model, and their mask."""
    with moiety.record_routes(model) as trace:
        tokens = model.generate(TOKENS, attention_mask=MASK, max_new_tokens=4, min_new_tokens=4, **options)
    mask = torch.cat([MASK, torch.ones(2, 4, dtype=torch.int64)], 1).repeat_interleave(len(tokens) // 2, 0)
    return trace, tokens, mask


def totals(model, passes=None):
    return {int(stats.loads.sum()) for stats in moiety.routing_stats(model, passes, reset=True).values()}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"do_sample": True, "num_return_sequences": 2}],
    ids=str,
)
def test_generate_records_what_a_full_pass_chooses(family, options):
    if family == "llama4_text" and "cache_implementation" in options:
        pytest.importorskip("transformers", "5.27", "its Llama 4 cannot generate with a static cache")
    model = accelerated(family)
    trace, tokens, mask = rollout(model, **options)
    if options.get("use_cache", True):
        assert totals(model) == {2 * int(mask[:, :-1].sum())}
    assert routes(trace) == routes(recorded(model, tokens[:, :-1], mask[:, :-1]))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_replay_over_two_checkpointed_micro_batches(family, reentrant):
    model = accelerated(family)
    trace, tokens, mask = rollout(model)
    shake_routers(model)
    assert routes(trace) != routes(recorded(model, tokens[:, :-1], mask[:, :-1]))
    gradients = []
    for checkpointed in (False, True):
        model.train().zero_grad()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        losses = []
        for rows in (slice(0, 1), slice(1, 2)):
            with moiety.replay_routes(model, trace[rows]), moiety.record_routes(model) as again:
                losses.append(run(model, tokens[rows], mask[rows]).logits[mask[rows].bool()].square().mean())
            for (_, ids), (_, expected) in zip(routes(again), routes(trace[rows]), strict=True):
                assert ids[:-1] == expected  # the last sampled token is free
        sum(losses).backward()  # after both blocks have ended
        assert totals(model, "training") == {2 * int(mask.sum())}
        gradients.append([router.weight.grad.clone() for router in routers(model)])
    assert all(gradient.abs().sum() > 0 for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("module", SOURCES, ids=lambda name: name.split(".")[2])
def test_every_family_records_and_replays_a_padded_batch(module):
    model = whole_model(module, input_ids=TOKENS, attention_mask=MASK)
    if model is None:
        pytest.skip("its config does not shrink by the common rules; test_routers.py covers its router")
    if type(routers(model)[0]) is torch.nn.Linear:
        pytest.skip("in this release of transformers the block itself chooses the experts")
    moiety.accelerate(model, moiety.SwitchLoss(1, "sequence"))
    tokens, mask = TOKENS, MASK
    if hasattr(model, "generate"):
        trace, *whole = rollout(model)
        tokens, mask = (each[:, :-1] for each in whole)
    else:
        with moiety.record_routes(model) as trace:
            model(input_ids=tokens, attention_mask=mask)
    assert all(torch.equal(layer.lengths, mask.sum(1)) for layer in trace.layers)

    weights = [p for router in routers(model) for p in router.parameters() if p.requires_grad and p.dim() == 2]
    for weight in weights:
        weight.data.normal_(std=0.2)
    with moiety.replay_routes(model, trace), moiety.record_routes(model) as again:
        output = model.train()(input_ids=tokens, attention_mask=mask, use_cache=False)[0]
    (output.square().mean() + moiety.balance_loss(model)).backward()
    assert routes(again) == routes(trace)
    assert all(weight.grad.abs().sum() > 0 for weight in weights)


def test_a_row_that_has_ended_is_neither_counted_nor_recorded():
    model = accelerated()
    free = model.generate(TOKENS, attention_mask=MASK, max_new_tokens=6, min_new_tokens=6)
    assert free[0, 12] not in (free[0, 11], *free[1, 11:])
    totals(model)
    with moiety.record_routes(model) as trace:
        model.generate(TOKENS, attention_mask=MASK, max_new_tokens=6, eos_token_id=int(free[0, 12]))
    assert trace.layers[0].lengths.tolist() == [11 + 1, 7 + 5]
    assert totals(model) == {2 * 24}


def test_expert_256_is_replayed_with_the_current_gates():
    model, seen = accelerated(num_local_experts=257, num_hidden_layers=1), []
    (router,) = routers(model)
    router.weight.data[256] *= 30
    trace = recorded(model)
    assert (trace.layers[0].expert_ids == 256).any()
    shake_routers(model)
    router.register_forward_hook(lambda _, __, output: seen.extend(output))
    with moiety.replay_routes(model, trace):
        run(model, TOKENS, MASK)
    logits, gates, ids = (each[MASK.flatten().bool()] for each in seen)
    assert torch.equal(ids, trace.layers[0].expert_ids.long())
    torch.testing.assert_close(gates, logits.gather(1, ids).softmax(1))


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(st.integers(0, 10), min_size=2, max_size=2))
def test_padding_may_move_between_the_passes(pads):
    model = accelerated()
    left = (torch.arange(11) >= torch.tensor(pads)[:, None]).long()
    trace = recorded(model, TOKENS, left)
    shake_routers(model)
    shifted = torch.stack([row.roll(-pad) for row, pad in zip(TOKENS, pads, strict=True)])
    with moiety.replay_routes(model, trace):
        assert routes(recorded(model, shifted, left.flip(1))) == routes(trace)


@pytest.mark.parametrize("family", FAMILIES)
def test_replaying_its_own_routes_changes_no_bit(family):
    model = accelerated(family).bfloat16()
    expected = run(model, TOKENS, MASK).logits
    with moiety.record_routes(model) as trace:
        run(model, TOKENS, MASK)
    with moiety.replay_routes(model, trace):
        assert torch.equal(run(model, TOKENS, MASK).logits, expected)


@pytest.mark.parametrize(
    ("options", "name"),
    [({"num_beams": 2}, "beam_search"), ({"num_beams": 2, "do_sample": True}, "beam_sample"),
     ({"prompt_lookup_num_tokens": 2}, "assisted_generation")],
)  # fmt: skip
def test_modes_that_reorder_or_discard_tokens_are_refused(options, name):
    model = accelerated()
    with pytest.raises(ValueError, match=name), moiety.record_routes(model):
        model.generate(TOKENS[:1], max_new_tokens=3, **options)
    assert model.generate(TOKENS[:1], max_new_tokens=3, min_new_tokens=3, **options).shape == (1, 14)


def test_a_cache_from_before_the_block_is_refused():
    model = accelerated()
    trace = recorded(model)
    for block, word in [(moiety.record_routes(model), "recorded"), (moiety.replay_routes(model, trace), "replayed")]:
        cache = DynamicCache(config=model.config)
        model(TOKENS[:, :5], None, None, cache)
        with pytest.raises(ValueError, match=f"holds 5 positions, but 0 were {word}"), block:
            model(TOKENS[:, 5:], None, None, cache)


@pytest.mark.parametrize("additive", [False, True])
def test_padding_is_found_in_a_mask_of_four_dimensions(additive):
    model, real = accelerated(), MASK.flip(1).bool()
    mask = torch.ones(11, 11, dtype=torch.bool).tril() & real[:, None, None]
    model(TOKENS, attention_mask=torch.where(mask, 0.0, -1e9) if additive else mask)
    assert totals(model) == {2 * int(real.sum())}


def test_a_mask_may_be_as_long_as_a_static_cache():
    model = accelerated()
    cache, mask = StaticCache(model.config, 32), torch.nn.functional.pad(MASK, (0, 21))
    with torch.no_grad(), moiety.record_routes(model) as trace:
        for piece in TOKENS.split(6, 1):
            model(piece, mask, None, cache)
    assert trace.layers[0].lengths.tolist() == [11, 7]
    assert totals(model) == {2 * 18}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older releases have no other name
@pytest.mark.parametrize("attention", ["full", "sliding", "indexed"])
def test_the_padding_of_a_second_turn_is_found_with_a_static_cache(attention):
    if attention == "indexed":
        pytest.importorskip("transformers", "5.27")
        model = moiety.accelerate(
            whole_model("transformers.models.deepseek_v32.modeling_deepseek_v32", input_ids=TOKENS)
        )
    else:
        model = accelerated(sliding_window=8 if attention == "sliding" else None)
    options = {"past_key_values": StaticCache(model.config, 32), "max_new_tokens": 1}
    tokens = model.generate(TOKENS, attention_mask=MASK, **options)
    mask = torch.cat([MASK, torch.ones(2, 1, dtype=torch.int64), MASK], 1)
    model.generate(torch.cat([tokens, TOKENS], 1), attention_mask=mask, **options)
    assert totals(model) == {2 * int(mask.sum())}


def test_a_transform_refuses_the_replay_that_it_would_skip():
    model = accelerated()
    trace, gradient = recorded(model), torch.func.grad(lambda x: routers(model)[0](x)[1][0, 0])
    gradient(torch.randn(22, 32))
    with pytest.raises(ValueError, match=r"under torch\.func"), moiety.replay_routes(model, trace):
        gradient(torch.randn(22, 32))


def test_a_pass_leaves_no_mask_behind_even_if_it_fails():
    model = accelerated()
    with pytest.raises(IndexError):
        model(TOKENS + 1000, attention_mask=MASK)
    model.model.layers[0].mlp(torch.randn(2, 11, 32))
    assert totals(model) == {0, 2 * 22}


def test_another_thread_does_not_see_the_mask():
    model, other = accelerated(), accelerated()

    def interrupt(*_):
        thread = threading.Thread(target=other, args=(TOKENS,))
        thread.start()
        thread.join()

    model.model.layers[0].register_forward_hook(interrupt)
    run(model, TOKENS, MASK)
    assert (totals(model), totals(other)) == ({2 * 18}, {2 * 22})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_counts_and_records_for_itself(clone):
    model = accelerated("deepseek_v3")
    twin = clone(model)
    trace = rollout(twin, use_cache=False)[0]
    assert totals(model) == {0}
    assert routes(trace) == routes(rollout(model)[0])


def test_compiled_models_count_and_replay():
    model = accelerated()
    torch.compiler.reset()
    with torch.no_grad():
        run(torch.compile(model, backend="aot_eager", fullgraph=True), TOKENS, MASK)
    assert totals(model) == {2 * 18}
    trace, compiled = recorded(model), torch.compile(model, backend="aot_eager")
    shake_routers(model)
    with moiety.replay_routes(compiled, trace):
        assert routes(recorded(compiled)) == routes(trace)
