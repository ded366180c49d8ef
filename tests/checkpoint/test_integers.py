"""Integers in compressed-tensors: other writers' schemes and layouts, and what is refused."""

import json
from dataclasses import replace

import pytest
import torch

import lowroll
from lowroll import Engine, LowrollError
from lowroll.checkpoint.writer.layout import Layout
from lowroll.conversion.check import check
from lowroll.formats import BF16, FP32, scheme_for
from lowroll.formats.scheme import integer_scheme

import folders
import tiny
from checks import assert_same_tensors, same_bits, same_rollouts
from vendors import encodings

QUERY = "model.layers.0.self_attn.q_proj"
INPUTS = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}


def dense(inner=128):
    sizes = {"hidden_size": 128, "intermediate_size": inner, "num_attention_heads": 4}
    return tiny.model("llama", **sizes, head_dim=32, num_hidden_layers=1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save(dense(), tmp_path_factory.mktemp("source"))


def write(source, out, bits, group_size, scale_dtype, packed=True, inputs=None):
    """Quantize on a grid that uses the lowest code and negative scales. Return the right values."""
    folders.convert(source, out, "bf16")
    half = 2 ** (bits - 1)
    right = {}

    def quantize(weights):
        for name in [name for name in weights if name.endswith("proj.weight")]:
            values = weights.pop(name).float()
            groups = values.unflatten(-1, (-1, group_size or values.shape[-1]))
            scale = (groups.gather(-1, groups.abs().argmax(-1, True)) / -half).to(scale_dtype)
            codes = (groups / scale).round().clamp(-half, half - 1)
            right[name] = (codes * scale.float()).flatten(-2)
            weights[f"{name}_scale"] = scale[..., 0]
            if packed:
                fields = (codes.long() + half).view(len(values), -1, 32 // bits)
                weights[f"{name}_packed"] = (fields << torch.arange(0, 32, bits)).sum(-1).int()
                weights[f"{name}_shape"] = torch.tensor(values.shape)
            else:
                weights[name] = codes.flatten(-2).to(torch.int8)

    folders.edit_weights(out, quantize)
    weights = {"type": "int", "num_bits": bits, "group_size": group_size}
    weights["strategy"] = "group" if group_size else "channel"
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    declared = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    declared["ignore"] = ["lm_head"]
    folders.edit_json(out / "config.json", lambda c: c.update(quantization_config=declared))
    return right


def findings(folder, **options):
    return {finding.kind: finding for finding in check(folder, **options).findings}


@pytest.mark.parametrize(
    ("bits", "group_size", "scale_dtype", "packed", "scheme"),
    [
        (8, 32, torch.bfloat16, True, scheme_for("int8")),
        (8, 64, torch.float32, False, integer_scheme(8, 64, FP32)),
        (8, None, torch.bfloat16, False, scheme_for("int8_channel")),
        (4, 32, torch.bfloat16, False, scheme_for("int4")),
        (4, 32, torch.float16, True, integer_scheme(4, 32, FP32)),
        (4, 128, torch.bfloat16, True, integer_scheme(4, 128, BF16)),
        (4, None, torch.float32, True, integer_scheme(4, None, FP32)),
    ],
)
@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.long)])
def test_another_writers_integers_run_as_stored(
    source, tmp_path, bits, group_size, scale_dtype, packed, scheme, backend
):
    folder = tmp_path / "theirs"
    right = write(source, folder, bits, group_size, scale_dtype, packed)
    read = folders.matrices(folder)
    assert all(torch.equal(read[name], values) for name, values in right.items())
    assert not findings(folder, against=source)

    engine = Engine(folder, kv_format="fp32", backend=backend)
    assert {entry.scheme for entry in engine.plan.entries} == {None, scheme}
    (rollout,) = engine.generate([[3, 1, 4, 1, 5]], max_tokens=4, ignore_eos=True)
    policy = dense()
    policy.load_state_dict(folders.tensors(source) | right)
    with torch.no_grad():
        assert (lowroll.score(policy, [rollout])[0] - rollout.logprobs).abs().max() < 2e-4


def test_groups_of_128_are_kept_by_their_own_plan_and_by_updates(source, tmp_path):
    theirs = tmp_path / "theirs"
    write(source, theirs, 4, 128, torch.bfloat16)
    layout = Layout.load(theirs)
    copy = folders.convert(theirs, tmp_path / "copy", layout.plan)
    assert_same_tensors(folders.tensors(copy), folders.tensors(theirs))
    assert Layout.load(copy).plan == layout.plan

    trained = folders.convert(source, tmp_path / "trained", layout.plan)
    sent = dict(layout.tensors(layout.quantize(folders.tensors(source).items())))
    assert same_bits(*(each[f"{QUERY}.weight_packed"] for each in (sent, folders.tensors(trained))))
    assert sent[f"{QUERY}.weight_scale"].shape[1] == 1
    assert not findings(trained, against=source)


def test_groups_that_no_kernel_takes_are_refused_as_stored_but_convert(source, tmp_path, command):
    theirs = tmp_path / "theirs"
    right = write(source, theirs, 4, 16, torch.bfloat16)
    for use in (Engine, Layout.load):
        with pytest.raises(LowrollError, match=r"groups of 16, .* multiples of 32\. Name a format"):
            use(theirs)
    assert "groups of 16" in command("audit", theirs, "--against", source).stderr
    assert not findings(theirs, against=source)
    out = folders.convert(theirs, tmp_path / "out", "int4")
    name = f"{QUERY}.weight"
    assert same_bits(
        folders.matrices(out)[name], lowroll.quantize(right[name], "int4").dequantize()
    )
    assert same_rollouts(*map(folders.sample, (Engine(out), Engine(theirs, "int4"))))


def test_int4_has_kimis_bytes_and_gets_them_again_after_it_is_decoded_to_bf16(source, tmp_path):
    first = folders.convert(source, tmp_path / "first", "int4")
    stored = folders.tensors(first)
    kimis, _ = encodings.kimi_int4(folders.tensors(source)[f"{QUERY}.weight"], None)
    assert all(torch.equal(stored[QUERY + suffix], each) for suffix, each in kimis.items())
    decoded = folders.convert(first, tmp_path / "decoded", "bf16")
    assert folders.contents(folders.convert(decoded, tmp_path / "again", "int4")) == (
        folders.contents(first)
    )


def test_unpacked_w4a8_is_run_but_cannot_be_sent_until_it_is_converted(source, tmp_path):
    theirs = tmp_path / "theirs"
    write(source, theirs, 4, 32, torch.bfloat16, packed=False, inputs=INPUTS)
    assert "only if they are packed" in findings(theirs, target="sglang")["unsupported"].cause
    with pytest.raises(LowrollError, match=r"is int8 .*, but lowroll would send it packed"):
        Layout.load(theirs)
    out = folders.convert(theirs, tmp_path / "out", "int4", activations="int8")
    assert {e.activations for e in Layout.load(out).plan.entries if e.scheme} == {"int8"}
    assert same_rollouts(*(folders.sample(Engine(each)) for each in (out, theirs)))

    folders.edit_weights(theirs, lambda weights: weights[f"{QUERY}.weight"][1, 2].fill_(8))
    assert list(findings(theirs)["contradiction"].names) == [f"{QUERY}.weight"]
    with pytest.raises(LowrollError, match="codes that do not fit 4 bits"):
        Engine(theirs)


@pytest.mark.parametrize(
    ("corrupt", "kind"),
    [
        (lambda weights: weights.pop(f"{QUERY}.weight_shape"), "contradiction"),
        (lambda weights: weights[f"{QUERY}.weight_shape"][1].fill_(64), "contradiction"),
        (lambda weights: weights[f"{QUERY}.weight_scale"][3, 1].fill_(0), "bad-scale"),
        (lambda weights: weights[f"{QUERY}.weight_scale"][3, 1].fill_(torch.inf), "bad-scale"),
        (lambda weights: weights[f"{QUERY}.weight_scale"][3].mul_(2), "large-error"),
        # Two's complement, where each byte should have 128 added.
        (
            lambda weights: weights[f"{QUERY}.weight_packed"].view(torch.uint8).add_(128),
            "large-error",
        ),
    ],
)
def test_check_finds_a_fault_in_packed_int8(source, tmp_path, corrupt, kind):
    folders.edit_weights(out := folders.convert(source, tmp_path / "out", "int8"), corrupt)
    assert list(findings(out, against=source)) == [kind]


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int8", {"dialect": "fp8"}, "not int8. Use --dialect compressed-tensors"),
        ("int4", {"dialect": "modelopt"}, "not int4. Use --dialect compressed-tensors"),
        ("nvfp4", {"activations": "int8"}, "--activations none, and give --activations int8 to"),
        ("mxfp4", {"activations": "int8"}, "--activations none, and give --activations int8 to"),
        ("int8_channel", {"activations": "none"}, "4 in an int32, but its width is 130"),
    ],
)
def test_what_cannot_be_written_is_refused_with_a_remedy(tmp_path, format, options, message):
    inner = 130 if format == "int8_channel" else 128
    model = dense(inner)
    with pytest.raises(LowrollError, match=message):
        lowroll.convert(model, tmp_path / "out", format, **options)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    model = tiny.model("qwen3_moe", **tiny.BLOCKS, num_hidden_layers=1)
    return tiny.save(model, tmp_path_factory.mktemp("moe"))


def unsupported(folder):
    """List the targets that `check` says would not load a checkpoint."""
    return [t for t in ("vllm", "sglang", "transformers") if findings(folder, target=t)]


@pytest.mark.parametrize(
    ("others", "storage", "targets"),
    [
        ("int8", "pack-quantized", ["transformers"]),
        ("int8_channel", "mixed-precision", ["sglang", "transformers"]),
    ],
)
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*transformers")
def test_int4_experts_in_a_mix(moe, tmp_path, others, storage, targets):
    plan = lowroll.plan(moe, others)
    entries = (
        replace(entry, scheme=scheme_for("int4"), activations="none")
        if ".experts." in entry.name
        else entry
        for entry in plan.entries
    )
    plan = replace(plan, entries=tuple(entries))
    result = lowroll.convert(moe, tmp_path / "out", plan)
    assert f"decodes experts in int4 as {others}" in result.caveats[0]
    assert folders.quant_config(result.path)["format"] == storage
    assert unsupported(result.path) == targets
    assert same_rollouts(*map(folders.sample, (Engine(result.path), Engine(moe, plan))))


@pytest.mark.parametrize(
    ("format", "activations", "refusing"),
    [
        ("int8", "dynamic", ["vllm"]),
        ("int8", "none", []),
        ("int8_channel", "dynamic", ["sglang"]),
        ("int8_channel", "static", ["vllm", "sglang"]),
        ("int4", "none", []),
        ("int4", "int8", ["vllm"]),
    ],
)
@pytest.mark.filterwarnings("always:.*has no scheme")
def test_plan_says_which_server_takes_integer_experts(moe, command, format, activations, refusing):
    arguments = "plan", moe, "--format", format, "--activations", activations, "--json", "--target"
    for target in ("vllm", "sglang"):
        result = command(*arguments, target)
        assert ("has no scheme" in result.stderr) == (target in refusing)
        if target not in refusing:
            serve = json.loads(result.stdout)["launch"]["serve"]
            assert ("marlin" in serve) == ((target, format) == ("sglang", "int4"))


@pytest.mark.parametrize(
    ("format", "renormalizes", "verdict"),
    [("int4", True, "runs"), ("int4", False, "refuses"), ("int8", True, "refuses")],
)
def test_flashinfer_takes_only_int4_experts_that_it_can_route(
    command, format, renormalizes, verdict
):
    tiny.config("qwen3_moe", **tiny.BLOCKS, norm_topk_prob=renormalizes).save_pretrained("model")
    result = command("backends", "model", "--format", format, "--target", "vllm")
    assert f"flashinfer_trtllm: {verdict}" in result.stdout


def test_sglang_takes_groups_of_integers_only_in_marlins_tiles():
    model = dense(96)
    assert lowroll.plan(model, "int4", target="vllm").quantized
    with pytest.raises(LowrollError, match="128×96 of down_proj fit none of Marlin's tiles"):
        lowroll.plan(model, "int4", target="sglang")
