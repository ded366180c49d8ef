"""Each CPU kernel against its reference, and against itself in other batches."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lowroll.formats import FORMATS, Scheme, scheme_for
from lowroll.formats.elements import E4M3, FP32
from lowroll.formats.scheme import integer_scheme
from lowroll.kernels import (
    PAGE_SIZE,
    ActivationFunction,
    ActivationQuantizer,
    ExpertWeights,
    LayerCache,
    PagedBatch,
    StaticScale,
    cases,
    cpu,
    reference,
)
from lowroll.kernels.interface import POINTWISE

from checks import assert_invariant, same_bits

BACKENDS = pytest.mark.parametrize("backend", [cpu, reference], ids=["cpu", "reference"])
SCHEMES = {format: scheme_for(format) for format in FORMATS if format != "bf16"}
PRECISIONS = {
    "fp32": (torch.float32, "none"),
    "bf16": (torch.bfloat16, "none"),
    **{format: (scheme, "none") for format, scheme in SCHEMES.items()},
    "fp8 blocks of 64x256": (Scheme(block=(64, 256)), "none"),
    **{
        f"{format}, inputs too": (SCHEMES[format], "dynamic")
        for format in (
            "fp8_block",
            "fp8_channel",
            "mxfp8",
            "nvfp4",
            "mxfp4",
            "int8",
            "int8_channel",
        )
    },
    **{
        f"{format}, INT8 inputs": (SCHEMES[format], "int8") for format in ("nvfp4", "mxfp4", "int4")
    },
    "int4 in groups of 96": (integer_scheme(4, 96, FP32), "none"),
    "int4 in groups of 256, INT8 inputs": (integer_scheme(4, 256, FP32), "int8"),
}
SILU = ActivationFunction()
EACH_CACHE = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.float32], ids=str)
EACH_PRECISION = pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)


def make_weight(backend, stack, precision):
    """Allocate a weight in this precision, and write the stack into it."""
    storage, activations = precision
    quantizer = None
    if activations != "none":
        scheme = storage.for_inputs(activations)
        quantizer = ActivationQuantizer(backend.round_inputs, scheme)
    weight = backend.allocate(stack.shape, storage, quantizer)
    weight.write(0, reference.quantize(stack, storage) if isinstance(storage, Scheme) else stack)
    return weight


def whole_groups(size, precision):
    """Round a size up to whole groups in the formats that need them."""
    storage, _ = precision
    group = storage.block[1] if isinstance(storage, Scheme) and storage.block[0] == 1 else None
    return size + -size % (group or 1)


def input_scheme(format):
    return SCHEMES[format].for_inputs("int8" if format == "int4" else "dynamic")


def random_matrices(*shape):
    return torch.randn(shape) * shape[-1] ** -0.5


@EACH_PRECISION
@given(rows=st.integers(0, 110), outputs=st.integers(1, 200), inputs=st.integers(1, 300))
def test_linear(precision, rows, outputs, inputs):
    torch.manual_seed(rows)
    inputs = whole_groups(inputs, precision)
    x, w = torch.randn(rows, inputs), random_matrices(1, outputs, inputs)
    ours, theirs = (b.linear(x, make_weight(b, w, precision)) for b in (cpu, reference))
    assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@EACH_PRECISION
def test_linear_is_batch_invariant(precision):
    inputs = whole_groups(300, precision)
    x, weight = (
        torch.randn(101, inputs),
        make_weight(cpu, random_matrices(1, 200, inputs), precision),
    )
    assert_invariant(lambda rows: cpu.linear(x[rows], weight), len(x))


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("inputs", [127, 128])
def test_codes_times_codes_are_added_one_by_one_in_fp32(rows, inputs):
    """This holds with the BF16 dot instruction and without. Every code is there; scales are 1."""
    values = E4M3.decode(torch.arange(256).byte()).nan_to_num(448)
    w, x = (values[torch.randperm(n * inputs) % 256].view(n, inputs) for n in (70, rows))
    w[:, 0] = x[:, 1] = 448
    expected = torch.zeros(rows, 70)
    for k in range(inputs):
        expected += x[:, k, None] * w[:, k]  # each product is exact
    weight = make_weight(cpu, w[None], PRECISIONS["fp8_block, inputs too"])
    assert same_bits(cpu.linear(x, weight), expected)
    assert not same_bits((x.double() @ w.double().T).float(), expected)


@EACH_PRECISION
@given(outputs=st.integers(1, 200), inputs=st.integers(1, 300))
def test_a_packed_weight_reads_back_as_it_was_written(precision, outputs, inputs):
    stack = random_matrices(2, outputs, whole_groups(inputs, precision))
    ours, theirs = (make_weight(backend, stack, precision).read(1) for backend in (cpu, reference))
    if isinstance(theirs, torch.Tensor):
        assert same_bits(ours, theirs)
    else:
        assert same_bits(ours.codes, theirs.codes)
        assert same_bits(ours.block_scales(), theirs.block_scales())


@EACH_PRECISION
def test_a_packed_weight_decodes_to_the_values_of_its_codes(precision):
    stack = random_matrices(2, 70, whole_groups(201, precision))
    ours, theirs = (make_weight(b, stack, precision).decoded(1) for b in (cpu, reference))
    assert_close(ours, theirs, rtol=2**-22, atol=0)


@pytest.mark.parametrize("name", [k for k, (s, _) in PRECISIONS.items() if isinstance(s, Scheme)])
@given(outputs=st.integers(1, 300), inputs=st.integers(1, 1300), transposed=st.booleans())
def test_one_pass_packs_what_two_do(name, outputs, inputs, transposed):
    scheme, _ = precision = PRECISIONS[name]
    stack = random_matrices(3, outputs, whole_groups(inputs, precision)).bfloat16()
    stack = stack.mT.contiguous().mT if transposed and outputs < 100 else stack
    expected, weight = (make_weight(cpu, each, precision) for each in (stack, stack.flip(0)))
    for part in (slice(1), slice(1, 3)):
        overall = scheme.overall_scale(cpu.amax(stack[part])) if scheme.has_overall_scale else None
        weight.quantize_from(part.start or 0, stack[part], overall)
    for field in ("_data", "_scales", "_factors", "_shared"):
        assert torch.equal(getattr(weight, field), getattr(expected, field)), field


@pytest.mark.parametrize("format", ["nvfp4", "int8_channel"])
def test_calibration_multiplies_unrounded_inputs_by_integer_weights(format):
    scheme, x, stack = SCHEMES[format], torch.randn(5, 208), random_matrices(1, 70, 208)
    static = StaticScale(inputs := scheme.for_inputs("static"), amax=torch.zeros(()))
    weight = cpu.allocate(
        stack.shape, scheme, ActivationQuantizer(cpu.round_inputs, inputs, static)
    )
    weight.write(0, reference.quantize(stack, scheme))
    assert same_bits(
        cpu.linear(x, weight), cpu.linear(x, make_weight(cpu, stack, (scheme, "none")))
    )
    assert static.amax == x.abs().max()


def test_rows_are_looked_up_in_int8():
    stack, ids = random_matrices(1, 200, 96), torch.tensor([199, 0, 64, 0])
    weight = make_weight(cpu, stack, PRECISIONS["int8, inputs too"])
    assert same_bits(
        weight.rows(ids), reference.quantize(stack[0], SCHEMES["int8"]).dequantize()[ids]
    )


def test_each_matrix_of_a_stack_takes_its_own_part_of_the_input():
    x, stack = torch.randn(9, 3, 40), random_matrices(3, 70, 40)
    expected = torch.einsum("tek,enk->ten", x, stack).flatten(1)
    for backend in (cpu, reference):
        weight = make_weight(backend, stack, PRECISIONS["fp32"])
        assert_close(backend.linear(x.flatten(1), weight), expected)
    fp8 = PRECISIONS["fp8_block, inputs too"]
    assert_close(*(b.linear(x.flatten(1), make_weight(b, stack, fp8)) for b in (cpu, reference)))


@pytest.mark.parametrize("format", ["fp8_block", "mxfp8", "nvfp4", "int8", "int8_channel"])
def test_a_matmul_does_not_hide_an_overflow_in_an_input_that_it_rounds(format):
    x, weight = (
        torch.ones(2, 160),
        make_weight(cpu, random_matrices(1, 9, 160), (SCHEMES[format], "dynamic")),
    )
    x[1, 131] = torch.inf
    assert cpu.linear(x, weight).isfinite().sum(1).tolist() == [9, 0]


def experts_case(precision, function=SILU, biased=False):
    """Make `run(backend, rows)` for a block in which expert 0 gets no token, 1 one and 2 all 63."""
    hidden, inner = whole_groups(150, precision), whole_groups(200, precision)
    x, topk_weights = torch.randn(63, hidden), torch.rand(63, 2)
    ids = torch.stack([torch.full((63,), 2), torch.randint(3, 6, (63,))], dim=1)
    ids[40, 1] = 1
    stacks = *random_matrices(2, 6, inner, hidden), random_matrices(6, hidden, inner)
    biases = tuple(torch.randn(stack.shape[:2]) if biased else None for stack in stacks)

    @cache
    def block(backend):
        gate, up, down = (make_weight(backend, stack, precision) for stack in stacks)
        return ExpertWeights(None if function.name == "relu2" else gate, up, down, function, biases)

    def run(backend, rows):
        return backend.experts(x[rows], ids[rows], topk_weights[rows], block(backend))

    return run


@EACH_PRECISION
def test_experts_with_none_one_and_many_tokens(precision):
    run = experts_case(precision)
    ours, theirs = run(cpu, slice(None)), run(reference, slice(None))
    wrong = ~torch.isclose(ours, theirs, rtol=1e-5, atol=1e-5).all(-1)
    # A hidden value that lies within an fp32 rounding of a tie may take the other FP8 code.
    assert wrong.sum() <= (precision[1] != "none")
    assert_close(ours, theirs, rtol=0, atol=0.02)


@EACH_PRECISION
def test_experts_are_batch_invariant(precision):
    run = experts_case(precision)
    assert_invariant(lambda rows: run(cpu, rows), 63)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        SILU,
        ActivationFunction("clamped_silu", 0.7),
        ActivationFunction("gpt_oss", 1.2, 1.702),
        ActivationFunction("relu2"),
        ActivationFunction("gelu_tanh"),
    ],
    ids=lambda function: function.name,
)
def test_each_function_of_the_experts(function, biased):
    run = experts_case(PRECISIONS["fp8_block"], function, biased)
    assert_close(run(cpu, slice(None)), run(reference, slice(None)), rtol=1e-5, atol=1e-5)
    assert_invariant(lambda rows: run(cpu, rows), 63)


@pytest.mark.parametrize("format", SCHEMES)
@pytest.mark.parametrize("static", [None, 0.004])
@given(rows=st.integers(1, 5), size=st.integers(1, 300), exponent=st.integers(-30, 30))
def test_inputs_are_rounded_to_the_bits_of_the_reference(format, static, rows, size, exponent):
    torch.manual_seed(size)
    scheme = input_scheme(format)
    x = torch.randn(rows, whole_groups(size, (scheme, None))) * 2.0 ** (exponent * (not static))
    x[0, :40] = 0
    static = static if scheme.has_overall_scale else None
    rounded = cpu.round_inputs(x, scheme, static)
    assert same_bits(rounded, reference.round_inputs(x, scheme, static))
    assert same_bits(rounded[-1:], cpu.round_inputs(x[-1:], scheme, static))


@BACKENDS
@pytest.mark.parametrize("format", SCHEMES)
def test_rounding_does_not_hide_an_overflow(backend, format):
    x = torch.ones(2, 32)
    x[1, 3] = torch.inf
    rounded = backend.round_inputs(x, input_scheme(format), None)
    assert rounded.isfinite().all(1).tolist() == [True, False]


def test_an_expert_that_does_not_exist_is_never_read():
    weight = make_weight(cpu, random_matrices(2, 8, 8), PRECISIONS["bf16"])
    with pytest.raises(IndexError):
        cpu.experts(
            torch.ones(1, 8), torch.tensor([[2]]), torch.ones(1, 1), ExpertWeights(*[weight] * 3)
        )


@given(rows=st.integers(1, 9), width=st.integers(1, 300), size=st.sampled_from([0, 1e-3, 1, 1e6]))
def test_rms_norm(rows, width, size):
    torch.manual_seed(width)
    x, weight = torch.randn(rows, width) * size, torch.randn(width)
    assert_close(cpu.rms_norm(x, weight, 1e-6), reference.rms_norm(x, weight, 1e-6))


@given(width=st.integers(1, 300), mean=st.sampled_from([0, 3, -100]), biased=st.booleans())
def test_layer_norm(width, mean, biased):
    torch.manual_seed(width)
    x, weight = torch.randn(3, 2, width) + mean, torch.randn(width)
    bias = torch.randn(width) if biased else None
    ours, theirs = (backend.layer_norm(x, weight, bias, 0.1) for backend in (cpu, reference))
    wide = (None if each is None else each.double() for each in (weight, bias))
    assert_close(theirs, torch.nn.functional.layer_norm(x.double(), [width], *wide, 0.1).float())
    assert_close(ours, theirs, rtol=1e-6, atol=1e-6 * (5 + abs(mean)))  # the mean is rounded


@given(
    tokens=st.integers(1, 9),
    heads=st.integers(1, 5),
    half=st.integers(1, 70),
    rest=st.integers(0, 9),
)
def test_rotary(tokens, heads, half, rest):
    torch.manual_seed(half)
    x, angles = torch.randn(tokens, heads, 2 * half + rest), torch.rand(tokens, half) * 7
    cos, sin = angles.cos(), angles.sin()
    assert same_bits(cpu.rotary(x, cos, sin), reference.rotary(x, cos, sin))


def test_norm_is_batch_invariant():
    x, weight = torch.randn(40, 150), torch.randn(150)
    assert_invariant(lambda rows: cpu.rms_norm(x[rows], weight, 1e-6), len(x))
    assert_invariant(lambda rows: cpu.layer_norm(x[rows], weight, -weight, 1e-6), len(x))


def attention_case(backend, heads, kv_heads, dim, window, dtype, has_sinks=False):
    """Make `run(rows)` for sequences of 37 and 50 tokens, on scattered pages among NaN."""
    torch.manual_seed(dim)
    tables = torch.tensor([[5, 0, 3, 0], [1, 7, 2, 6]])
    positions = torch.cat([torch.arange(37), torch.arange(50)])
    sequences = torch.tensor([0] * 37 + [1] * 50)
    slots = tables[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    q, k, v = torch.randn(87, heads, dim), *torch.randn(2, 87, kv_heads, dim)
    shape = (8, *backend.page_shape(kv_heads, dim))
    if dtype == torch.uint8:  # the largest keys are clamped
        pages = LayerCache(torch.full(shape, 0x7F, dtype=dtype), (0.007, 0.02))
    else:
        pages = LayerCache(torch.full(shape, torch.nan, dtype=dtype))
    sinks = torch.randn(heads) * 3 if has_sinks else None
    backend.write_kv(pages, k, v, slots)

    def run(rows):
        batch = PagedBatch(positions[rows], sequences[rows], slots[rows], tables)
        window_start = window and (batch.positions - window + 1).clamp(min=0)
        return backend.attention(q[rows], pages, batch, dim**-0.5, window_start, sinks)

    return run


@pytest.mark.parametrize("window", [None, 1, 5, 16, 21])
@pytest.mark.parametrize("heads", [(4, 2, 64), (3, 1, 24), (2, 2, 130), (5, 5, 2)], ids=str)
@EACH_CACHE
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention(heads, window, dtype, has_sinks):
    runs = (
        attention_case(backend, *heads, window, dtype, has_sinks) for backend in (cpu, reference)
    )
    ours, theirs = (run(slice(None)) for run in runs)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("heads", "kv_shape"), [(16, (2, 256, 0)), (16, (1, 512, 0)), (20, (1, 576, 512))], ids=str
)
@EACH_CACHE
def test_attention_with_the_widest_heads(heads, kv_shape, dtype):
    """These are the heads of Qwen3-Next, of Gemma 4's global layers, and of GLM-4.7-Flash."""
    case = cases.attention_case(dtype, heads, kv_shape, False, False)
    assert replace(case, tolerance=1e-5).fault(cpu, torch.device("cpu")) is None


@pytest.mark.parametrize("window", [None, 21])
@EACH_CACHE
def test_attention_is_batch_invariant(window, dtype):
    assert_invariant(attention_case(cpu, 6, 2, 40, window, dtype, has_sinks=True), 87)


@given(st.integers(0, 70), st.integers(1, 9), st.sampled_from([1, 2, 3, 20]), st.integers(0, 50))
def test_samples_that_share_a_prompts_pages_attend_as_each_would_alone(prompt, n, heads, window):
    tables, shared = torch.randperm(n * 8).view(n, 8), prompt // PAGE_SIZE
    tables[:, :shared] = tables[0, :shared].clone()
    positions, q = prompt + torch.randint(40, (n,)), torch.randn(n, heads, 40)
    slots, (k, v) = torch.arange(n * 8 * PAGE_SIZE), torch.randn(2, n * 8 * PAGE_SIZE, 1, 40)

    def run(backend, rows):
        pages = LayerCache(torch.empty(n * 8, *backend.page_shape(1, 40), dtype=torch.bfloat16))
        backend.write_kv(pages, k, v, slots)
        window_start = (positions[rows] - window + 1).clamp(min=0) if window else None
        batch = PagedBatch(positions[rows], rows, slots, tables)
        return backend.attention(q[rows], pages, batch, 0.2, window_start)

    together = run(cpu, torch.arange(n))
    assert_close(together, run(reference, torch.arange(n)))
    assert same_bits(together, torch.cat([run(cpu, row) for row in torch.arange(n).split(1)]))


@pytest.mark.parametrize("function", POINTWISE)
def test_pointwise(function):
    x = torch.cat([torch.randn(30, 7) * 4, torch.tensor([[-200.0, -30, -1e-9, 0, 1e-9, 30, 80]])])
    assert_close(cpu.pointwise(x, function), reference.pointwise(x, function))
    assert_invariant(lambda rows: cpu.pointwise(x[rows], function), len(x))


def test_tanh_keeps_its_digits_at_every_size():
    sizes = torch.cat([torch.logspace(-30, 38, 500), torch.linspace(0, 3, 3000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    expected = x.double().tanh().float()
    assert_close(cpu.pointwise(x, "tanh"), expected, rtol=3e-7, atol=0, equal_nan=True)


def in_chunks(run, state_shape, size):
    """Call `run(rows, states, batch)` on two sequences of 11 tokens, `size` of each at a time."""
    states, out = torch.full((3, *state_shape), torch.nan), []
    for positions in torch.arange(11).split(size):
        sequences = torch.tensor([0, 1]).repeat_interleave(len(positions))
        unused, rows = torch.empty(0), sequences * 11 + positions.repeat(2)
        batch = PagedBatch(positions.repeat(2), sequences, unused, unused, torch.tensor([2, 0]))
        out.append(run(rows, states, batch).unflatten(0, (2, -1)))
    return torch.cat(out, dim=1)


def assert_recurrent(run, state_shape):
    """Check a recurrent kernel against the reference, and against itself in any chunks."""
    whole = in_chunks(partial(run, cpu), state_shape, 11)
    assert_close(whole, in_chunks(partial(run, reference), state_shape, 11))
    for size in (1, 2, 3):
        torch.set_num_threads(size)
        assert same_bits(in_chunks(partial(run, cpu), state_shape, size), whole)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("silu", [False, True])
def test_convolve(biased, silu):
    x, taps, bias = torch.randn(22, 300), torch.randn(4, 300), torch.randn(300) if biased else None
    assert_recurrent(lambda b, rows, *rest: b.convolve(x[rows], taps, bias, *rest, silu), (3, 300))


@pytest.mark.parametrize("delta", [False, True])
def test_scan(delta):
    (q, k), v, gates = random_matrices(2, 22, 2, 9), torch.randn(22, 6, 37), torch.rand(2, 22, 6)

    def run(backend, rows, *rest):
        return backend.scan(q[rows], k[rows], v[rows], tuple(gates[:, rows]), delta, *rest)

    assert_recurrent(run, (6, 9, 37))


def log_softmax(backend, logits, temperature=1.0, top_k=0, top_p=1.0):
    rows = len(logits)
    return backend.log_softmax(
        logits,
        torch.full((rows,), temperature),
        torch.full((rows,), top_k),
        torch.full((rows,), top_p, dtype=torch.float64),
    )


@given(
    vocabulary=st.integers(1, 3000),
    temperature=st.sampled_from([0.01, 0.7, 1.0, 30.0]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([1e-9, 0.31, 0.93, 1.0]),
    ties=st.booleans(),
)
def test_log_softmax(vocabulary, temperature, top_k, top_p, ties):
    torch.manual_seed(vocabulary)
    logits = torch.randn(3, vocabulary) * 3
    logits = logits.round() if ties else logits
    ours, theirs = (log_softmax(b, logits, temperature, top_k, top_p) for b in (cpu, reference))
    assert_close(ours, theirs)


def test_log_softmax_is_batch_invariant():
    logits = torch.randn(20, 5000) * 3
    assert_invariant(lambda rows: log_softmax(cpu, logits[rows], 0.7, 900, 0.9), len(logits))


@BACKENDS
@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.6}])
def test_truncation_renormalizes(backend, cut):
    logprobs = log_softmax(backend, torch.tensor([[0.5, 0.3, 0.2]]).log(), **cut)
    assert_close(logprobs.exp(), torch.tensor([[0.625, 0.375, 0.0]]))


@BACKENDS
def test_each_token_is_drawn_with_its_probability(backend):
    probabilities = torch.tensor([0.0, 0.5, 0.0, 0.125, 0.375, 0.0])
    uniforms = (torch.arange(800, dtype=torch.float64) + 0.5) / 800
    uniforms[0], uniforms[-1] = 0.0, 1 - 2**-53
    tokens = backend.sample(probabilities.log().expand(800, -1), uniforms)
    assert tokens.bincount(minlength=6).tolist() == [0, 400, 0, 100, 300, 0]
