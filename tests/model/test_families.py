"""One set of checks for every family, on tiny random models that were saved to disk."""

import copy
import functools
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from lowroll import Engine, LowrollError
from lowroll.formats import FORMATS
from lowroll.planning.families import FAMILIES, SERVED_FAMILIES

import families
import folders
from checks import same_rollouts

PROMPTS = [[(7 * i + 3) % 250 for i in range(37)], [5, 6, 7], list(range(90, 70, -1))]


@pytest.fixture(scope="module")
def saved_family(tmp_path_factory):
    """A function that gives a family's transformers model, and the folder that it is saved in."""

    @functools.cache
    def save(name):
        hf_model = families.model(name)
        folder = tmp_path_factory.mktemp("family")
        hf_model.save_pretrained(folder)
        return hf_model, folder

    return save


@pytest.fixture(params=families.params())
def name(request):
    return request.param


@pytest.fixture
def family(saved_family, name):
    return saved_family(name)


def sample(engine, prompts=PROMPTS):
    return engine.generate(prompts, n=3, max_tokens=10, ignore_eos=True)


@torch.no_grad()
def assert_matches(engine, hf_model, rollouts):
    for rollout, (prefilled, _) in zip(rollouts, engine.evaluate(rollouts), strict=True):
        logits = hf_model(input_ids=torch.tensor([rollout.fed_ids]), use_cache=False).logits
        assert (prefilled - logits[0, -len(prefilled) :].log_softmax(-1)).abs().max() < 2e-4


@pytest.mark.parametrize("name", families.NAMES)
def test_packed_prefill_matches_transformers_and_decode_has_its_bits(family):
    hf_model, folder = family
    engine = Engine(folder, kv_format="fp32")
    rollouts = sample(engine)
    assert_matches(engine, hf_model, rollouts)
    for rollout, (prefilled, _) in zip(rollouts, engine.evaluate(rollouts), strict=True):
        assert torch.equal(rollout.logprobs, prefilled[range(10), rollout.token_ids])


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_bits_depend_on_no_batch_chunk_preemption_or_thread(family, format):
    expected = sample(Engine(family[1], format))
    torch.set_num_threads(3)
    constrained = Engine(family[1], format, max_batch_tokens=7, kv_cache_tokens=80)
    assert same_rollouts(sample(constrained), expected)
    assert constrained.stats.preemptions
    torch.set_num_threads(1)
    assert same_rollouts(sample(constrained, PROMPTS[:1]), expected[:3])


def test_the_reference_backend_agrees(family):
    ours, reference = (Engine(family[1], kv_format="fp32", backend=b) for b in ("cpu", "reference"))
    rollouts = sample(ours)[::3]
    results = zip(ours.evaluate(rollouts), reference.evaluate(rollouts), strict=True)
    for (a, experts), (b, expected) in results:
        assert (a - b).abs().max() < 1e-4
        assert experts is expected is None or torch.equal(experts, expected)


def fresh_load(hf_model, folder, format):
    """Load a folder as `convert` plans it: gpt-oss's own dialect quantizes only experts."""
    keep = ["self_attn"] if (hf_model.config.model_type, format) == ("gpt_oss", "mxfp4") else None
    return Engine(folder, format, keep=keep)


def each_format():
    """Pair every family with every format. CI has the two main ones, and the others in turn."""
    for index, case in enumerate(families.params()):
        (name,) = case.values
        main = "fp8_block", "nvfp4", list(FORMATS)[index % len(FORMATS)]
        for format in FORMATS:
            in_ci = format in main or name in ("granitemoe", "gpt_oss")
            yield pytest.param(name, format, marks=case.marks if in_ci else pytest.mark.long)


@pytest.mark.parametrize(("name", "format"), list(each_format()))
def test_a_conversion_and_a_sync_equal_a_fresh_load(name, family, format, tmp_path):
    hf_model, folder = family
    converted = Engine(folders.convert(folder, tmp_path / "out", format))
    expected = folders.sample(fresh_load(hf_model, folder, format))
    assert same_rollouts(folders.sample(converted), expected)

    converted.sync(families.model(name, seed=1))
    assert not same_rollouts(folders.sample(converted), expected)
    converted.sync(hf_model)
    assert same_rollouts(folders.sample(converted), expected)

    decoded = copy.deepcopy(hf_model)
    decoded.load_state_dict(folders.matrices(tmp_path / "out"), strict=False)
    assert_matches(
        Engine(tmp_path / "out", activations="none", kv_format="fp32"), decoded, expected
    )


def test_every_family_is_tested():
    assert {name for name, each in FAMILIES.items() if each.routing} == set(families.SETTINGS)
    assert set(FAMILIES) == {*families.SETTINGS, *families.DENSE}
    assert set(SERVED_FAMILIES) == set(families.SERVED)


def test_the_table_in_the_docs_is_that_of_these_tests():
    page = (Path(__file__).parents[2] / "docs/families.md").read_text()
    assert families.table() in page, "`python tests/support/families.py` prints the table"


def other_moe_types():
    """Yield each causal LM type whose configuration counts experts, and that is no family."""
    mapping = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    root = Path(transformers.__file__).parent / "models"
    for name in sorted(name for name in mapping if name.removesuffix("_text") not in FAMILIES):
        sources = (path.read_text() for path in root.glob(f"{name}/configuration_*.py"))
        if any(re.search(r"(num|n)_(local_|routed_)?experts\b", text) for text in sources):
            yield name


def test_every_other_moe_type_is_refused_by_name(tmp_path):
    names = list(other_moe_types())
    assert len(names) + len(families.SETTINGS) > 43
    for name in names:
        with warnings.catch_warnings(action="ignore"):
            transformers.AutoConfig.for_model(name).save_pretrained(tmp_path)
        with pytest.raises(LowrollError, match=f"the engine does not run {name} models"):
            Engine(tmp_path)
