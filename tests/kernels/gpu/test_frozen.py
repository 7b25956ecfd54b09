"""Frozen weights on the GPU's back ends, beyond what every back end must pass."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from triton.runtime import interpreter

import moiety
from moiety.kernels import Activation, FrozenWeight, linear
from moiety.kernels.gpu import decode, language, matrices, product, unpacking
from moiety.kernels.gpu.grouped_mm import GroupedMM
from moiety.kernels.gpu.tune import random_frozen
from tests.kernels.frozen import KINDS, frozen
from tests.kernels.gpu.cards import DEVICE
from tests.kernels.gpu.traffic import Meter
from tests.kernels.problems import assert_near, exact_results, problem, results
from tests.kernels.test_frozen import check_product, inputs_for

INTERLEAVED = Activation("silu", limit=1.0, interleaved=True)


@pytest.fixture(autouse=True)
def reads_stay_in_bounds(monkeypatch):
    """In the interpreter, every byte that a product reads must belong to an argument or to a listed tensor."""
    spans, listed, load = [], [], interpreter.InterpreterBuilder.create_masked_load
    list_distances = matrices._list_distances

    def launch(kernel, *arguments, **options):
        given = [tensor for value in arguments for tensor in (value if type(value) is tuple else [value])]
        for tensor in (value for value in given + listed if isinstance(value, torch.Tensor) and value.numel()):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize))
        language.launch(kernel, *arguments, **options)
        spans.clear()

    def checked_load(self, pointers, mask, *others):
        if spans:
            size, (low, high) = pointers.get_element_ty().primitive_bitwidth // 8, np.array(spans, np.uint64).T
            read = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)][:, None]
            assert ((low <= read) & (read + size <= high)).any(1).all() and not (read % size).any()
        return load(self, pointers, mask, *others)

    if DEVICE.type == "cpu":
        monkeypatch.setattr(matrices, "_list_distances", lambda *a: listed.extend(a[0]) or list_distances(*a))
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", checked_load)
        for module in (decode, product):
            monkeypatch.setattr(module, "launch", launch)


def assert_decodes_exactly(weight):
    """Rows of the identity pick out each weight, in both directions."""
    for each in (weight, weight.mT):
        rows = torch.eye(each.shape[1], dtype=each.dtype, device=DEVICE)
        assert_close(linear(rows, each, backend="triton").T, each.dequantize(), rtol=0, atol=0)


def matrix(kind, out, width, dtype):
    return FrozenWeight(frozen(kind, (1, out, inputs_for(kind, width)), dtype, 2, device=DEVICE)[0].parts, True)


@pytest.mark.parametrize(
    ("kind", "out", "width", "dtype"),
    [
        *((kind, 70, 90, torch.bfloat16) for kind in KINDS),
        ("int4", 136, 256, torch.float16),  # groups of 128, which take two steps
        ("int8", 8, 190, torch.float32),  # groups of 64
        ("mxfp4", 3, 32, torch.float16),  # too few scales for a word
        ("fp8", 130, 130, torch.float16),
    ],
)
def test_weights_are_decoded_bit_for_bit(kind, out, width, dtype):
    assert_decodes_exactly(matrix(kind, out, width, dtype))


@pytest.mark.parametrize("encoding", ["fp8", "mxfp4"])
def test_every_code_keeps_its_meaning(encoding):
    """One code a row, so that NaN spoils no other. MXFP4's scales run from the least to 2^110, and end with NaN."""
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)
    if encoding == "fp8":
        stored = codes[:, None].view(torch.float8_e4m3fn), torch.full((2, 1), 300.0, device=DEVICE)
    else:
        stored = codes[:, None, None].repeat(1, 1, 16), codes.where(codes == 255, codes % 238).flip(0)[:, None].clone()
        stored[1][0], stored[1][255 - 0x77] = 255, 0
    weight = FrozenWeight.of(encoding, (256, 1 if encoding == "fp8" else 32), torch.float32, *stored)
    rows = torch.eye(weight.shape[1], device=DEVICE)[:2]
    expected = weight.dequantize()[:, :2]
    assert expected.isnan().any()
    assert_close(linear(rows, weight, backend="triton").T, expected, rtol=0, atol=0, equal_nan=True)


def test_words_need_not_be_aligned():
    header, blocks = matrix("int4", 8, 32, torch.float32).parts
    shifted = blocks.new_empty(blocks.numel() + 2)[2:].view(blocks.shape).copy_(blocks)
    assert_decodes_exactly(FrozenWeight([header, shifted], True))


def layer(kind, T, d, n, E, k, flipped=False, apart=False, **options):
    """The arguments, and the same with the weights decoded."""
    arguments = problem(T, inputs_for(kind, d), inputs_for(kind, n), E, k, device=DEVICE, bias=True, **options)
    for name, pieces in (("w_up", arguments["activation"].branches), ("w_down", 1)):
        shape, dtype = (arguments[name].mT if flipped else arguments[name]).shape, arguments["x"].dtype
        weight = frozen(kind, shape, dtype, pieces, device=DEVICE)[0]
        if apart and "pieces" not in kind:
            stored = [[part.clone() for part in tensor] for tensor in weight.parts[1:]]
            weight = FrozenWeight.of(kind, shape, dtype, *stored)
        arguments[name] = weight.mT if flipped else weight
    return arguments, arguments | {name: arguments[name].dequantize() for name in ("w_up", "w_down")}


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        ("int4", (1, 300, 36, 4, 3), {"dtype": torch.bfloat16}),
        ("int4", (1, 20, 70, 2, 1), {"activation": "relu2", "apart": True}),
        ("int8", (2, 18, 21, 16, 2), {"activation": INTERLEAVED, "dtype": torch.float16}),
        ("mxfp4", (1, 32, 32, 3, 9), {"activation": INTERLEAVED, "apart": True}),
        ("fp8 in pieces", (1, 50, 37, 3, 2), {}),
        ("wider in pieces", (1, 7, 13, 3, 2), {"dtype": torch.bfloat16}),
    ],
)
def test_generation_takes_two_launches(kind, sizes, options, monkeypatch):
    (arguments, plain), launched, launch = layer(kind, *sizes, **options), [], decode.launch
    if sizes[-1] > 1:
        arguments["expert_ids"][0, 0] = sizes[3]
    expected = exact_results(plain)["y"]
    monkeypatch.setattr(decode, "launch", lambda *a, **o: launched.append(launch(*a, **o)))
    with torch.no_grad():
        assert_near(moiety.expert_ffn(**arguments, backend="triton"), expected, arguments["x"].dtype)
        assert len(launched) == 2
        arguments["expert_ids"][0, 0] = 2**40
        y = moiety.expert_ffn(**arguments, backend="triton")
    assert y[0].isnan().all() and y[1:].isfinite().all()


@pytest.mark.parametrize("backend", ["triton", "grouped_mm"])
@pytest.mark.parametrize(
    ("kind", "T", "options"),
    [
        ("int4", 1, {"flipped": True}),
        ("mxfp4", 9, {"apart": True, "activation": INTERLEAVED}),
        ("int8", 80, {"dtype": torch.bfloat16, "apart": True}),  # the tallest tile
    ],
)
def test_layers_in_other_layouts(kind, T, options, backend):
    arguments, plain = layer(kind, T, 24, 13, 2, 2, empty=True, **options)
    actual = results(moiety.expert_ffn, arguments, backend=backend)
    with torch.no_grad():
        actual["y without gradients"] = moiety.expert_ffn(**arguments, backend=backend)
    expected = exact_results(plain)
    for name, value in actual.items():
        assert_near(value, expected[name.split()[0]], value.dtype, name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("at_once", [1, 2 * 300 * 64])
def test_torch_s_products_decode_a_little_at_a_time(kind, at_once, monkeypatch):
    monkeypatch.setattr(unpacking, "WEIGHTS_AT_ONCE", at_once)
    check_product(kind, [0, 3, 0, 20, 1, 5, 0, 2], 300, 50, torch.float32, "grouped_mm", DEVICE)
    weight = matrix(kind, 300, 50, torch.float32)
    rows = torch.eye(weight.shape[1], device=DEVICE)
    assert torch.equal(linear(rows, weight, backend="grouped_mm").T, weight.dequantize())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("T", [1, 5])
@torch.no_grad()
def test_torch_s_products_decode_only_the_chosen_experts_together(kind, T, monkeypatch):
    (arguments, plain), asked, decode_one = layer(kind, T, 32, 32, 9, 2), [], unpacking.decode
    arguments["expert_ids"][:] = torch.tensor([7, 2])
    stack, chosen = [], unpacking._chosen
    monkeypatch.setattr(unpacking, "decode", lambda *a: asked.append(a) or decode_one(*a))
    monkeypatch.setattr(unpacking, "_chosen", lambda *a: stack.append(sorted(map(int, a[2]))) or chosen(*a))
    y = moiety.expert_ffn(**arguments, backend="grouped_mm")
    assert len(asked) == 2 and all(experts == [2, 7] for experts in stack)
    assert_near(y, moiety.expert_ffn(**plain, backend="reference"), torch.float32)


@pytest.mark.parametrize("encoding", ["int8", "int4", "mxfp4", "fp8"])
@pytest.mark.parametrize("shape", [(64, 128, 256), (1, 8192, 256)])
def test_temporary_memory_does_not_grow_with_the_layer(encoding, shape, monkeypatch):
    monkeypatch.setattr(unpacking, "WEIGHTS_AT_ONCE", 1 << 16)
    (experts, out, width), weight = shape, random_frozen(encoding, shape, torch.bfloat16, DEVICE).parts
    rows = torch.ones(experts, width, dtype=torch.bfloat16, device=DEVICE)
    with Meter() as meter:
        GroupedMM().product(rows, weight, None, torch.arange(experts + 1, device=DEVICE) if experts > 1 else None)
    assert meter.peak <= 20 * unpacking.WEIGHTS_AT_ONCE + 2 * out * width
