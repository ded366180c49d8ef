"""Every format in the engine: weights, activations, the FP8 KV cache and calibration."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import lowroll
from lowroll import Engine, LowrollError
from lowroll.formats import FORMATS

import simulation
import tiny
from checks import same_rollouts

QUANTIZED = [format for format in FORMATS if format != "bf16"]
ROUNDED = [(format, "dynamic") for format in QUANTIZED if format != "int4"]
ROUNDED += [(format, "int8") for format in ("nvfp4", "mxfp4", "int4")]
STATIC = ["fp8_tensor", "fp8_channel", "nvfp4"]
CALIBRATION = [[(11 * i + n) % 250 for i in range(40)] for n in range(4)]
SHORT = [[token, token + 1] for token in range(0, 200, 5)]


def model(model_type="qwen3_moe", seed=0):
    return tiny.model(model_type, seed, **tiny.GROUPED)


def sample(engine):
    return engine.generate(CALIBRATION[:2], n=2, max_tokens=8, ignore_eos=True)


def fake_quantize(x, format, amax=None):
    return lowroll.quantize(x, format, amax=amax).dequantize()


def fake_quantize_tokens(x, format, amax=None):
    return fake_quantize(x[..., None, :], format, amax)[..., 0, :]


@torch.no_grad()
def quantize_weights(hf_model, format):
    """Round the weights in fused groups: q, k and v share a global scale, as do gate and up."""
    for layer in hf_model.model.layers:
        attention = layer.self_attn
        mlp = layer.mlp
        groups = [[attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]]
        groups.append([attention.o_proj.weight])
        if hasattr(mlp, "experts"):
            groups += [fused.chunk(2) for fused in mlp.experts.gate_up_proj]
            groups += [[down] for down in mlp.experts.down_proj]
        else:
            groups += [[mlp.gate_proj.weight, mlp.up_proj.weight], [mlp.down_proj.weight]]
        for group in groups:
            amax = max(w.abs().max() for w in group) if format in ("fp8_tensor", "nvfp4") else None
            for weight in group:
                weight.copy_(fake_quantize(weight, format, amax))
    return simulation.with_bf16_cache(hf_model)


def typical_gap(engine, hf_model):
    """Measure the gap on short samples, of which few come within an fp32 rounding of a tie."""
    rollouts = engine.generate(SHORT, max_tokens=3, ignore_eos=True)
    return simulation.gaps(hf_model, rollouts).quantile(0.7)


@pytest.mark.parametrize(("format", "activations"), ROUNDED)
def test_weights_and_dynamic_activations_are_the_simulated_ones(format, activations):
    hf_model = model()
    for layer in hf_model.model.layers:  # so that a scale that is not shared would show
        layer.self_attn.v_proj.weight.data *= 1.3
    plain, dynamic = (Engine(hf_model, format, activations=a) for a in ("none", activations))
    assert typical_gap(plain, quantize_weights(hf_model, format)) < 2e-5
    assert typical_gap(dynamic, hf_model) > 5e-3
    in_groups = "int8" in (format, activations)
    rounded = simulation.int8_groups if in_groups else partial(fake_quantize_tokens, format=format)
    simulation.quantize_activations(hf_model, rounded)
    assert typical_gap(dynamic, hf_model) < 2e-5


@pytest.mark.parametrize("format", QUANTIZED)
def test_by_default_8_bit_formats_quantize_activations_and_4_bit_ones_do_not(format):
    used = {entry.activations for entry in lowroll.plan(model(), format).entries if entry.scheme}
    assert used == {"none" if format.endswith("4") else "dynamic"}


@pytest.mark.parametrize("format", STATIC)
def test_static_scales_cover_the_largest_input_and_are_applied(format):
    hf_model = model("llama")
    engine = Engine(hf_model, format, activations="static", calibration=CALIBRATION)
    linears = [
        m for m in quantize_weights(hf_model, format).model.modules() if type(m) is nn.Linear
    ]
    largest = {}
    hooks = [
        m.register_forward_pre_hook(lambda m, args: largest.update({m: args[0].abs().max()}))
        for m in linears
    ]
    hf_model(torch.tensor(CALIBRATION))
    names = {module: f"{name}.weight" for name, module in hf_model.named_modules()}
    groups = {entry.name: entry.group for entry in engine.plan.entries}
    limit, input_format = (2688, "nvfp4") if format == "nvfp4" else (448, "fp8_tensor")
    for module, hook in zip(linears, hooks, strict=True):
        hook.remove()
        amax = engine.calibration.scales.inputs[groups[names[module]]] * limit
        assert amax == pytest.approx(largest[module].item(), rel=1e-3)
        module.register_forward_pre_hook(
            lambda _, args, a=amax: fake_quantize_tokens(args[0], input_format, a)
        )
    assert typical_gap(engine, hf_model) < 2e-5


def test_an_fp8_cache_is_the_simulated_one():
    hf_model = model("llama")
    engine = Engine(hf_model, kv_format="fp8", calibration=CALIBRATION)
    assert typical_gap(engine, simulation.with_bf16_cache(hf_model)) > 5e-3
    scales = list(engine.calibration.scales.kv.values())
    assert typical_gap(engine, simulation.with_fp8_cache(hf_model, scales)) < 2e-5

    cache = hf_model.eval()(torch.tensor(CALIBRATION), use_cache=True).past_key_values.layers[0]
    largest = [held.abs().max().item() / 448 for held in (cache.keys, cache.values)]
    assert scales[0] == pytest.approx(largest, rel=1e-5)


def test_an_fp8_cache_without_scales_says_so():
    with pytest.warns(UserWarning, match="No scales are stored for the FP8 KV cache"):
        engine = Engine(model("llama"), kv_format="fp8")
    assert typical_gap(engine, simulation.with_fp8_cache(model("llama"), [(1, 1)] * 2)) < 2e-5


@pytest.mark.parametrize(
    ("format", "activations"),
    ROUNDED + [(format, "static") for format in STATIC],
)
def test_the_bits_depend_on_neither_batch_nor_threads_nor_syncs(format, activations):
    options = {"activations": activations, "kv_format": "fp8", "calibration": CALIBRATION}
    expected = sample(Engine(model("granitemoe"), format, **options))
    torch.set_num_threads(3)
    options |= {"max_batch_tokens": 7, "kv_cache_tokens": 64, "calibration": CALIBRATION[::-1]}
    engine = Engine(model("granitemoe"), format, **options)
    scales = engine.calibration.scales
    engine.sync(model("granitemoe", seed=1))
    assert not same_rollouts(sample(engine), expected)
    engine.sync(model("granitemoe"))
    assert same_rollouts(sample(engine), expected)
    assert engine.calibrate(CALIBRATION).scales == scales


def test_fused_matrices_share_a_scale_in_any_order_even_from_one_buffer():
    def through_one_buffer(tensors):
        buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()))
        for name in sorted(tensors, key=lambda name: name[::-1]):
            yield name, buffer[: tensors[name].numel()].view_as(tensors[name]).copy_(tensors[name])

    engine = Engine(model(), "nvfp4")
    expected = sample(engine)
    engine.sync(through_one_buffer(model().state_dict()))
    assert same_rollouts(sample(engine), expected)


def test_an_expert_that_calibration_never_reached_is_reported_and_still_works():
    steps = []
    engine = Engine(
        model(), "fp8_tensor", activations="static", calibration=[[5]], progress=steps.append
    )
    found = engine.calibration
    assert (steps, found.tokens) == ([1], 1)
    assert [sorted(counts) for counts in found.expert_tokens.values()] == [[0, 0, 0, 1, 1]] * 2
    assert [len(experts) for experts in found.unreached.values()] == [3, 3]
    assert "4 of 10 experts" in found.report()[1]
    assert found.report()[2].startswith("Not reached: model.layers.0.mlp: ")
    assert min(found.scales.inputs.values()) > 0
    rollouts = sample(engine)
    assert len(rollouts[0].experts.unique()) == 5
    assert rollouts[0].logprobs.isfinite().all()


def test_an_interrupted_calibration_leaves_the_old_scales():
    def interrupt(_):
        raise KeyboardInterrupt

    engine = Engine(model(), "nvfp4", activations="static", calibration=CALIBRATION)
    before = sample(engine)
    with pytest.raises(KeyboardInterrupt):
        engine.calibrate([[1]], progress=interrupt)
    assert same_rollouts(sample(engine), before)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("nvfp4", {"activations": "static"}, "Give prompts to calibrate on"),
        ("nvfp4", {"activations": "static", "calibration": []}, "at least one prompt"),
        ("nvfp4", {"calibration": CALIBRATION}, "nothing to calibrate"),
        ("mxfp4", {"activations": "static"}, "mxfp4 activations 'static'; choose from none, dyn"),
    ],
)
def test_bad_settings(format, options, message):
    with pytest.raises(LowrollError, match=message):
        Engine(model(), format, **options)


def test_the_commands_calibrate_on_a_file_or_on_their_own_prompts(command, tmp_path):
    tiny.save(model(), tmp_path / "model")
    (tmp_path / "mine.txt").write_text("abc\n")
    options = ["model", "--format=nvfp4", "--activations=static", "--kv-format=fp8"]
    result = command("generate", *options, "hi", "--max-tokens=2", "--calibration=mine.txt")
    assert "Calibrated 18 scales on 22 tokens" in result.stderr

    result = command(
        "audit", *options, "--format=fp8_tensor", "--limit=2", "--max-tokens=2", "--json"
    )
    assert "Calibrating on the built-in prompts" in result.stderr
    variants = json.loads(result.stdout)["variants"]
    assert [v["format"] for v in variants] == ["bf16", *["nvfp4"] * 2, *["fp8_tensor"] * 2]
    assert [bool(v["calibration"]) for v in variants] == [False, *[True] * 4]


@pytest.mark.parametrize("format", ["fp8_block", "fp8_tensor", "nvfp4"])
def test_torchs_default_type_changes_no_bit(format):
    """vLLM, for one, makes it BF16 while it loads."""
    hf_model = tiny.model("granitemoe", **tiny.GROUPED)

    def run():
        engine = Engine(hf_model, format, kv_format="fp8", calibration=[[1, 2, 3]])
        return engine.generate([[4, 5, 6]], n=2, max_tokens=4, top_p=0.9)

    expected = run()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert same_rollouts(run(), expected)
    finally:
        torch.set_default_dtype(torch.float32)
