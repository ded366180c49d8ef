"""Routing: its arithmetic, its name, and the check of a family's declaration."""

import ast
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers.models.phimoe.modeling_phimoe import sparsemixer

import lowroll
from lowroll import Engine, LowrollError, Routing, RoutingMethod
from lowroll.kernels import cpu, reference
from lowroll.kernels.reference.routing import weigh_experts
from lowroll.planning.families import FAMILIES
from lowroll.routing import SCORINGS

import families
import peers
from checks import assert_invariant, same_bits
from outside import installed

BACKENDS = pytest.mark.parametrize("backend", [cpu, reference], ids=["cpu", "reference"])
MINIMAX = Routing(scoring="sigmoid", top_k=2, renormalize=True, bias_space="score")
DEEPSEEK = replace(MINIMAX, num_groups=4, topk_groups=2, scale=2.5)
PHI = Routing(scoring="sparsemixer", top_k=2, jitter=0.01)


@pytest.fixture(scope="module")
def vectors(shared):
    tensors = load_file(shared / "vectors/routing.safetensors")
    cases = json.loads((shared / "vectors/cases.json").read_text())["routing"]
    assert len(cases) == 30
    return tensors, [(c, Routing(**{key: c[key] for key in MINIMAX.document()})) for c in cases]


@pytest.mark.parametrize("route", [lowroll.route, reference.route], ids=["cpu", "reference"])
def test_vectors_from_peers(vectors, route):
    tensors, cases = vectors
    for case, routing in cases:
        name = case["name"]
        logits, bias = tensors[f"{name}.logits"], tensors.get(f"{name}.bias")
        if route is reference.route:
            logits, bias = logits.float(), bias if bias is None else bias.float()
        ids, weights = route(logits, routing, bias)
        ids, order = ids.sort()
        assert ids.tolist() == tensors[f"{name}.ids"].tolist(), name
        assert_close(weights.gather(1, order), tensors[f"{name}.weights"], rtol=1e-5, atol=0)


def test_a_bias_in_bf16_would_choose_other_experts(vectors):
    tensors, name = vectors[0], "bias_bf16_flip"
    routing, bias = replace(MINIMAX, top_k=8), tensors[f"{name}.bias"].bfloat16()
    ids = lowroll.route(tensors[f"{name}.logits"], routing, bias)[0].sort()[0].tolist()
    assert ids == tensors[f"{name}.ids_bf16_bias"].tolist() != tensors[f"{name}.ids"].tolist()


def test_each_vector_is_classed_as_the_kernel_that_computes_it(vectors):
    for case, routing in vectors[1]:
        names = [method.name for method in routing.methods] or [None]
        assert case["kernel_method"] in names, case["name"]
        if case["name"].startswith("family") and case["vllm_method"] in names:
            assert routing.method.name == (
                "Llama4" if "llama4" in case["name"] else case["vllm_method"]
            )


@pytest.mark.parametrize(
    "nearly",
    [
        replace(MINIMAX, renormalize=False),
        replace(MINIMAX, scoring="softmax"),
        replace(MINIMAX, scoring="sqrtsoftplus"),
        replace(DEEPSEEK, bias_space=None),
        replace(DEEPSEEK, bias_space="logit"),
        Routing(top_k=2, renormalize=True, scale=2.0),
        Routing(top_k=1, scoring="sigmoid", scale=2.0),
        PHI,
    ],
    ids=str,
)
def test_a_routing_that_is_nearly_a_method_is_unspecified(nearly):
    assert nearly.method is RoutingMethod.Unspecified


@pytest.mark.peer
def test_the_methods_are_flashinfers():
    source = ast.parse((installed(peers.FLASHINFER) / "flashinfer/tllm_enums.py").read_text())
    (enum,) = (n for n in source.body if getattr(n, "name", None) == "RoutingMethodType")
    members = (node for node in enum.body if isinstance(node, ast.Assign))
    theirs = {node.targets[0].id: ast.literal_eval(node.value) for node in members}
    theirs = {name: v[0] if isinstance(v, tuple) else v for name, v in theirs.items()}
    assert {method.name: method.value for method in RoutingMethod} == theirs


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_values_are_translated_by_name(engine):
    assert RoutingMethod.MiniMax2.value_in(engine) == 7
    assert RoutingMethod.Unspecified.value_in(engine) == 9
    assert RoutingMethod.TopKSigmoid.value_in("flashinfer") == 9
    with pytest.raises(LowrollError, match="no routing method called TopKSigmoid"):
        RoutingMethod.TopKSigmoid.value_in(engine)


@given(
    scoring=st.sampled_from([scoring for scoring in SCORINGS if scoring != PHI.scoring]),
    renormalize=st.booleans(),
    groups=st.sampled_from([(0, 0), (1, 1), (4, 2), (6, 3)]),
    bias_space=st.sampled_from([None, "score", "logit"]),
    top_k=st.integers(1, 12),
    ties=st.booleans(),
)
def test_the_kernel_matches_the_reference(scoring, renormalize, groups, bias_space, top_k, ties):
    torch.manual_seed(top_k)
    routing = Routing(
        scoring=scoring,
        top_k=top_k,
        renormalize=renormalize and scoring != "none",
        num_groups=groups[0],
        topk_groups=groups[1],
        bias_space=bias_space,
        scale=1.5,
    )
    logits, bias = torch.randn(20, 24) * 3, torch.randn(24) if bias_space else None
    logits = logits.round() if ties else logits
    (ids, weights), theirs = (backend.route(logits, routing, bias) for backend in (cpu, reference))
    assert torch.equal(ids, theirs[0])
    assert_close(weights, theirs[1])


def test_routing_is_batch_invariant():
    logits, bias = torch.randn(40, 152), torch.randn(152)
    assert_invariant(lambda rows: cpu.route(logits[rows], DEEPSEEK, bias)[1], len(logits))
    assert_invariant(lambda rows: cpu.route(logits[rows] + 50, PHI, None)[1], len(logits))


@BACKENDS
@pytest.mark.parametrize("jitter", [0.0, 0.01, 0.25])
def test_sparsemixer_and_its_gradient_are_transformers_in_eval_mode(backend, jitter):
    """Whole numbers tie, and lie exactly at the threshold. Far from 0, many are near each other."""
    noise = torch.randn(40, 16)
    logits = torch.cat([noise, noise.round(), noise + 50, noise - 50, torch.zeros(1, 16)])
    routing = replace(PHI, jitter=jitter)
    ids, weights = backend.route(logits, routing, None)
    their_weights, their_ids = sparsemixer(logits.requires_grad_(), jitter, training=False)
    assert torch.equal(ids, their_ids)
    assert_close(weights, their_weights)
    outputs, dy = (weigh_experts(logits, ids, routing), their_weights), torch.randn(ids.shape)
    assert_close(*(torch.autograd.grad(output, logits, dy) for output in outputs))


def test_only_sparsemixer_shows_a_jitter():
    assert PHI.document() == Routing(top_k=2).document() | {"scoring": PHI.scoring, "jitter": 0.01}
    assert "jitter" not in DEEPSEEK.document()
    assert str(PHI) == "top 2 by sparsemixer, with a jitter of 0.01"


@BACKENDS
@pytest.mark.parametrize("scoring", ["softmax", "sqrtsoftplus"])
def test_a_bias_on_the_scores_moves_the_choice_and_not_the_weights(backend, scoring):
    """ERNIE 4.5 routes so with softmax, and DeepSeek-V4 with sqrtsoftplus."""
    logits, bias = torch.randn(50, 64), torch.randn(64) * 0.05
    scores = logits.softmax(1) if scoring == "softmax" else logits.exp().log1p().sqrt()
    ids, weights = backend.route(logits, replace(MINIMAX, scoring=scoring, top_k=6), bias)
    assert ids.tolist() == (scores + bias).topk(6).indices.tolist()
    assert ids.tolist() != (logits + bias).topk(6).indices.tolist()
    assert_close(weights, scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True))


@BACKENDS
def test_ties_go_to_the_lower_index(backend):
    logits = torch.tensor([[1.0, 5.0, 1.0, 5.0, 1.0]])
    assert backend.route(logits, Routing(top_k=3), None)[0].tolist() == [[1, 3, 0]]


@BACKENDS
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_weights_stay_finite_when_scores_underflow(backend, scoring):
    logits, bias = torch.tensor([[-3e38, -1e4, -800.0, 5.0]]), torch.tensor([9.0, 9, 0, 0])
    ids, weights = backend.route(logits, replace(MINIMAX, scoring=scoring), bias)
    assert (ids.tolist(), weights.tolist()) == ([[0, 1]], [[0, 0]])


def test_logits_may_be_bf16_and_have_any_leading_axes():
    logits, bias = torch.randn(2, 3, 8).bfloat16(), torch.randn(8)
    wide = lowroll.route(logits.float().flatten(0, 1), DEEPSEEK, bias)
    for ours, expected in zip(lowroll.route(logits, DEEPSEEK, bias), wide, strict=True):
        assert same_bits(ours, expected.unflatten(0, (2, 3)))
    assert lowroll.route(torch.empty(0, 8), DEEPSEEK, bias)[0].shape == (0, 2)


@pytest.mark.parametrize(
    ("changes", "logits", "bias", "message"),
    [
        ({"top_k": 9, "topk_groups": 4}, None, None, "top_k is 9, but there are only 8 experts"),
        ({"top_k": 5}, None, None, "the 2 best groups hold only 4"),
        ({"num_groups": 3}, None, None, "3 groups do not divide 8 experts"),
        ({"topk_groups": 5}, None, None, "topk_groups must be at most 4"),
        ({"scoring": "sigmod"}, None, None, "Did you mean 'sigmoid'"),
        ({"scale": float("nan")}, None, None, "scale must be positive"),
        ({"jitter": -0.1}, None, None, "jitter must be 0 or more"),
        ({"jitter": 0.1}, None, None, "Only sparsemixer has a jitter"),
        ({"scoring": "sparsemixer"}, None, None, "sparsemixer has no bias and no groups"),
        ({"bias_space": None}, None, None, "A bias was given"),
        ({}, None, torch.zeros(7), r"The bias is \[7\], but there are 8 experts"),
        ({}, torch.full((2, 8), torch.nan), None, r"nan in the logits at \[0, 0\]"),
        ({}, torch.zeros(2, 8, dtype=torch.int64), None, "not torch.int64"),
    ],
)
def test_bad_input(changes, logits, bias, message):
    logits = torch.zeros(2, 8) if logits is None else logits
    with pytest.raises(LowrollError, match=message):
        lowroll.route(
            logits, replace(DEEPSEEK, **changes), torch.zeros(8) if bias is None else bias
        )


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "nvfp4"])
def test_biases_of_7_and_7_01_stay_apart_through_load_conversion_and_sync(tmp_path, format):
    def with_biases(*biases):
        hf_model = families.model("minimax_m2", num_experts_per_tok=1)
        for name, tensor in hf_model.state_dict().items():
            if name.endswith("gate.weight"):
                tensor.zero_()
            elif name.endswith("correction_bias"):
                tensor.copy_(torch.tensor(biases))
        return hf_model

    def chosen(engine):
        return engine.generate([[1, 2, 3]], max_tokens=2)[0].experts.unique().tolist()

    hf_model = with_biases(7.0, 7.01, 0, 0)
    hf_model.save_pretrained(tmp_path / "source")
    lowroll.convert(tmp_path / "source", tmp_path / "out", format)
    engine = Engine(tmp_path / "out")
    assert chosen(Engine(hf_model, format)) == chosen(engine) == [1]
    engine.sync(with_biases(0, 0, 7.0, 7.01))
    assert chosen(engine) == [3]


@pytest.mark.parametrize(
    ("model_type", "mistake"),
    [
        ("step3p7", {"scale": 1.0}),
        ("deepseek_v3", {"num_groups": 0, "topk_groups": 0}),
        ("minimax_m2", {"bias_space": "logit"}),
        ("minimax_m2", {"bias_space": None}),
        ("olmoe", {"renormalize": True}),
        ("llama4", {"scoring": "softmax"}),
    ],
    ids=str,
)
def test_a_wrong_declaration_is_caught_by_the_models_own_router(monkeypatch, model_type, mistake):
    def mistaken(routing, config):
        return replace(routing(config), **mistake)

    hf_model, family = families.model(model_type), FAMILIES[model_type]
    wrong = replace(family, routing=partial(mistaken, family.routing))
    monkeypatch.setitem(FAMILIES, model_type, wrong)
    with pytest.raises(LowrollError, match="does not route as lowroll declares"):
        Engine(hf_model)
