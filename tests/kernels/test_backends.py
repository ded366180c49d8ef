"""Choosing kernels, and saying why."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from lowroll import Engine, LowrollError, MoeBackend, Routing, RoutingMethod, Supports
from lowroll.kernels import ActivationFunction, MoeRequirements, Requirements, choose_kernels, cpu

import families
import folders
import full_size
from checks import same_rollouts

MINIMAX2 = [RoutingMethod.MiniMax2]


@pytest.fixture
def register(tmp_path, monkeypatch):
    """A function that installs a backend as pip would, and returns the names of its calls."""
    site = tmp_path / "site"
    module = SimpleNamespace()
    lines = ["[lowroll.backends]"]
    metadata = site / "other-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: other\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setitem(sys.modules, "other", module)

    def install(name, speed=2.0, target=None, **supports):
        called = set()

        def recorded(operation):
            return lambda *arguments: called.add(operation) or getattr(cpu, operation)(*arguments)

        kernels = SimpleNamespace(**{op: recorded(op) for op in ("allocate", "experts", "route")})
        backend = MoeBackend(supports=Supports(**supports), load=lambda: kernels, speed=speed)
        setattr(module, name, backend)
        lines.append(f"{name} = {target or f'other:{name}'}")
        (metadata / "entry_points.txt").write_text("\n".join(lines))
        return called

    return install


def test_a_kernel_that_fixes_the_scale_refuses_step_and_one_that_applies_it_accepts(register):
    register("fixed", routing_methods=MINIMAX2, routing_scale=False)
    called = register("scaled", routing_methods=MINIMAX2)
    step = families.model("step3p7")
    with pytest.raises(LowrollError, match="fixes the scale at 1, and the model's is 3"):
        Engine(step, backend="fixed")
    assert Engine(step, backend="scaled").backend == "scaled"
    assert called == {"allocate", "experts", "route"}
    assert Engine(families.model("minimax_m2"), backend="fixed").backend == "fixed"


def test_auto_takes_the_fastest_that_fits_and_routes_outside_it_if_it_must(register):
    unused = register("fastest", speed=9.0, formats={"nvfp4": ["none"]})
    called = register("fixed", routing_methods=MINIMAX2, routing_scale=False)
    slower = register("slower", speed=0.5)
    step = families.model("step3p7")
    engine = Engine(step, "fp8")
    assert (engine.backend, called, unused | slower) == ("fixed", {"allocate", "experts"}, set())
    assert same_rollouts(folders.sample(engine), folders.sample(Engine(step, "fp8", backend="cpu")))


def test_a_named_backend_refuses_with_every_reason(register):
    register(
        "narrow",
        devices=["cuda"],
        formats={"fp8_block": ["none"]},
        functions=["silu"],
        biases=False,
        width_multiple=64,
        routing_methods=MINIMAX2,
        logits=["bfloat16"],
        max_experts=2,
        max_top_k=1,
    )
    with pytest.raises(LowrollError) as refusal:
        Engine(families.model("gpt_oss"), "fp8", backend="narrow")
    assert str(refusal.value).partition(": ")[2].split("; ") == [
        "it runs on cuda, not cpu",
        "with fp8_block weights its activations are none, not dynamic",
        "its experts compute silu, not gpt_oss",
        "its experts have no biases",
        "its widths are multiples of 64, not 96",
        "its routing computes MiniMax2, not RenormalizeNaive (top 2 by softmax, renormalized)",
        "its routing takes bfloat16 logits, not float32",
        "it routes among at most 2 experts, not 4",
        "it chooses at most 1 experts, not 2.",
    ]


def test_sparsemixer_goes_only_to_a_backend_that_declares_it(register):
    register("silent")
    register("declaring", speed=1.5, sparsemixer=True)
    routing, sizes = Routing(top_k=2, scoring="sparsemixer"), {"hidden": 8, "inner": 8}
    block = MoeRequirements(
        routing=routing, function=ActivationFunction(), precisions=(), experts=4, **sizes
    )
    needs = Requirements("cpu", (), (block,))
    auto, declaring, ours = (choose_kernels(name, needs) for name in ("auto", "declaring", "cpu"))
    assert (auto.name, auto.router, ours.router) == ("silent", cpu, cpu)
    assert declaring.router is declaring.moe is not cpu
    assert not ours.fused.can_route(routing)
    with pytest.raises(LowrollError, match="its routing does not declare sparsemixer"):
        choose_kernels("silent", needs)


def test_gelu_goes_only_to_a_backend_that_names_it(register):
    register("silent")
    assert Engine(families.model("olmoe")).backend == "silent"
    assert Engine(families.model("gemma4")).backend == "cpu"


def test_a_broken_plugin_is_named_and_the_other_backends_still_work(register):
    register("broken", target="no_such_module:backend")
    assert Engine(families.model("olmoe")).backend == "cpu"
    with pytest.raises(LowrollError, match="no_such_module:backend cannot be loaded"):
        Engine(families.model("olmoe"), backend="broken")


def test_nemotrons_combination_runs_in_the_fused_kernel():
    options = {"activations": "static", "calibration": folders.PROMPTS, "kv_format": "fp32"}
    ours, theirs = (
        Engine(families.model("nemotron_h"), "fp8_tensor", backend=name, **options)
        for name in ("cpu", "reference")
    )
    rollouts = folders.sample(ours)
    a, b = (torch.cat([logprobs for logprobs, _ in e.evaluate(rollouts)]) for e in (ours, theirs))
    assert (a - b).abs().median() < 1e-5


@pytest.fixture
def verdict(command, tmp_path):
    def of(name, *options):
        full_size.config(name).save_pretrained(tmp_path / name)
        result = command("backends", tmp_path / name, "--target", "vllm", *options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) if "--json" in options else result.stdout

    return of


@pytest.mark.parametrize(
    ("name", "options", "method", "caution"),
    [
        ("DeepSeek-R1", [], "DeepSeekV3", "rounds the bias to BF16"),
        ("MiniMax-M2.5", [], "MiniMax2", None),
        ("Step-3.7-Flash", [], "MiniMax2", "scale of 3"),
        (
            "Nemotron-3-Nano",
            ["--format", "fp8_tensor", "--activations", "static"],
            "DeepSeekV3",
            None,
        ),
    ],
)
def test_the_command_needs_only_a_configuration(verdict, name, options, method, caution):
    document = verdict(name, "--json", *options)
    assert {block["method"] for block in document["blocks"]} == {method}
    assert document["auto"] == "cpu"
    for each in (*document["backends"], document["target"]):
        assert each["routing_reasons"] == []
        assert each["reasons"] == ["it runs on cuda, not cpu"] * (each["backend"] == "triton")
    assert [caution in line for line in document["target"]["cautions"]] == [True] * bool(caution)


def test_the_command_gives_the_reason_for_a_refusal_and_names_the_versions(verdict):
    text = verdict("Nemotron-3-Nano", "--format", "fp8_tensor")
    assert "cpu: runs (chosen by auto)" in text
    assert "vLLM 0.32.0 with FlashInfer 0.7.8" in text
    assert text.endswith(
        "flashinfer_trtllm: refuses\n"
        "  - with fp8_tensor weights its activations are static, not dynamic\n"
    )


def test_a_gpu_is_judged_without_one_and_refused_where_there_is_none(verdict):
    assert "triton: runs (chosen by auto)" in verdict("DeepSeek-R1", "--device", "cuda")
    with pytest.raises(LowrollError, match="Cannot use cuda:99"):
        Engine(families.model("olmoe"), device="cuda:99")
