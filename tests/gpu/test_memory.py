"""Where the weights are held, and what happens when the device is full.

No test fills the GPU, which others may be using: they lower this process's own limit instead.
"""

import copy
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowroll import Engine, LowrollError, make_exact, score
from lowroll.engine import core_of
from lowroll.sync import slots
from lowroll.utils import memory

import families
from checks import assert_exact, gradients, same_bits, same_rollouts

ON_A_GPU = torch.cuda.is_available()
# These have a tied head, a matrix that is held as other stacks, and a shared expert's gate.
MODELS = [("granitemoe", "fp8_block"), ("deepseek_v3", "nvfp4"), ("qwen2_moe", "bf16")]


def each_model(*long):
    """Parametrize a test by MODELS. The interpreter leaves these to the `long` tier."""
    marks = dict.fromkeys(long, () if ON_A_GPU else pytest.mark.long)
    cases = [pytest.param(*case, marks=marks.get(case[0], ())) for case in MODELS]
    return pytest.mark.parametrize(("name", "format"), cases)


def model(name, seed=0):
    """Build a model. On a GPU it is deep, so that it outweighs what quantizing one tensor takes."""
    return families.model(name, seed, num_hidden_layers=24 if ON_A_GPU else 1)


def build(hf_model, format, device, **options):
    """Build an engine. The interpreter's calls its device cpu:0, to tell it from the host."""
    engine = Engine(hf_model, format, device=device, backend="triton", **options)
    if device.type == "cpu":
        weights = core_of(engine).weights
        weights.device = weights.location = torch.device("cpu", 0)
        weights.is_pinned = True
    return engine


def sample(engine):
    return engine.generate([[3, 10, 17]], max_tokens=8 if ON_A_GPU else 1, ignore_eos=True)


def contents(engine):
    """Read all the weights back, as the bytes that a delta is taken on."""
    read = core_of(engine).weights.read
    return {
        slot: slots.to_bytes(entry, read(entry, slot.part, slot.expert)).tobytes()
        for slot, entry in slots.slots_of(engine.plan).items()
    }


def parts(engine):
    return [part for matrix in core_of(engine).weights.matrices.values() for part in matrix]


@contextmanager
def limited_to(nbytes, device):
    """Let this process take no more of a GPU than `nbytes` beyond what it holds."""
    memory.release(device)
    previous = torch.cuda.get_per_process_memory_fraction(device)
    limit = torch.cuda.memory_reserved(device) + nbytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(device)[1], device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(previous, device)


def nearly_full(device):
    """Leave the device room to quantize a tensor, but less than a step's reserve."""
    if ON_A_GPU:
        return limited_to(2**27, device)
    return mock.patch.object(memory, "available_on", lambda device: 0 if device else 2**30)


class NoAllocations(TorchDispatchMode):
    """A mode in which making an empty tensor runs out of memory, unless on the meta device."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if "empty" in operation.__name__ and not result.is_meta and result.numel():
            raise torch.OutOfMemoryError
        return result


@contextmanager
def full(device):
    """Make every allocation on the device fail, although the checks beforehand pass."""
    with mock.patch.object(memory, "available_on", return_value=2**36):
        if not ON_A_GPU:
            with NoAllocations():
                yield
            return
        with limited_to(0, device):
            plugs = []  # for the gaps in the blocks that torch already holds
            for size in (2**20 + 512, 2**14, 512):
                with suppress(torch.OutOfMemoryError):
                    for _ in range(10_000):
                        plugs.append(torch.empty(size, dtype=torch.uint8, device=device))
            yield


@each_model("granitemoe")  # which sleeps beside a trainer, below
def test_sleep_gives_the_memory_back_and_wake_restores_every_bit(device, name, format):
    engine = build(model(name), format, device)
    before, held, on_device = sample(engine), contents(engine), set(map(id, parts(engine)))
    core, weight_bytes = core_of(engine), engine.weight_bytes
    cache_bytes = sum(pages.nbytes for pages in core.scheduler.kv_cache.pages.values())
    if ON_A_GPU:
        assert core.processor.kv_cache_tokens == 128 * core.text.context_length
        memory.release(device)
        awake = torch.cuda.memory_allocated(device)

    engine.sleep()
    assert core.weights.location == memory.HOST
    assert on_device.isdisjoint(map(id, parts(engine)))
    if ON_A_GPU:
        asleep, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        assert awake - asleep >= weight_bytes + cache_bytes
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved(device) == reserved
    assert contents(engine) == held

    engine.wake()
    assert core.weights.location == core.weights.device
    if ON_A_GPU:
        assert torch.cuda.memory_allocated(device) - asleep >= weight_bytes + cache_bytes
    assert (engine.weight_bytes, contents(engine)) == (weight_bytes, held)
    assert same_rollouts(sample(engine), before)


@each_model("deepseek_v3", "qwen2_moe")
def test_a_sync_that_does_not_fit_on_the_device_stages_on_the_host(device, name, format):
    first, second = model(name), model(name, seed=1)
    engine, fresh = build(first, format, device), build(second, format, device)
    weights, in_use, held = core_of(engine).weights, parts(engine), contents(engine)
    broken = second.state_dict()
    broken.pop("model.norm.weight")
    if ON_A_GPU:
        sample(engine)  # which captures a graph on the weights' addresses

    with nearly_full(device):
        if ON_A_GPU:
            allocated = torch.cuda.memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)
        with pytest.raises(LowrollError, match="missing"):
            engine.sync(broken)
        assert contents(engine) == held
        engine.sync(second)
        if ON_A_GPU:
            assert torch.cuda.max_memory_allocated(device) - allocated < engine.weight_bytes
    assert weights._retired  # the host's copy, which the next sync fills
    assert parts(engine) == in_use
    assert contents(engine) == contents(fresh)
    assert same_rollouts(sample(engine), sample(fresh))


def test_a_copy_that_was_staged_on_the_device_is_not_kept(device):
    engine, trained = build(model("granitemoe"), "bf16", device), model("granitemoe", seed=1)
    held = contents(engine)
    if ON_A_GPU:
        memory.release(device)
        allocated = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
    engine.sync(trained)
    assert contents(engine) != held
    assert not core_of(engine).weights._retired
    if ON_A_GPU:
        assert torch.cuda.max_memory_allocated(device) - allocated >= engine.weight_bytes
        assert torch.cuda.memory_allocated(device) - allocated < engine.weight_bytes / 10


def test_a_trainer_takes_a_step_while_the_engine_sleeps(device):
    hf_model = families.model("granitemoe", num_hidden_layers=1)
    options = {"activations": "static", "kv_format": "fp8", "calibration": [[1, 2, 3, 4]]}
    engine = build(hf_model, "fp8_tensor", device, **options)
    policy = make_exact(copy.deepcopy(hf_model).to(device), engine)
    before = sample(engine)
    own = policy.forward.quantized
    expected = gradients(policy, before)
    assert not own.packed

    # A sync writes into the very memory that the forward pass has read.
    policy.zero_grad()
    logprobs = torch.cat(score(policy, before))
    engine.sync(families.model("granitemoe", seed=1, num_hidden_layers=1))
    logprobs.backward(torch.arange(len(logprobs)).cos().to(logprobs))
    assert all(same_bits(p.grad, expected[name]) for name, p in policy.named_parameters())
    engine.sync(policy)

    engine.sleep()
    assert_exact(policy, before)
    gradients(policy, before)
    assert own.packed
    torch.optim.Adam(policy.parameters(), lr=0.01, foreach=False).step()
    assert engine.sync(policy) == 3
    assert core_of(engine).weights.location == memory.HOST
    assert not own.packed

    engine.wake()
    after = sample(engine)
    assert not same_rollouts(after, before)
    assert_exact(policy, after)
    assert not own.packed


def test_running_out_of_memory_is_a_refusal_and_the_engine_goes_on(device):
    hf_model = families.model("granitemoe", num_hidden_layers=1)
    engine = build(hf_model, "fp8_block", device)
    before = sample(engine)
    core_of(engine).clear_graphs()  # as a replay would allocate nothing
    with full(device), pytest.raises(LowrollError, match=r"running a step\. Lower max_batch"):
        engine.generate([list(range(200))], max_tokens=1)
    with full(device), pytest.raises(LowrollError, match="while staging the new weights"):
        engine.sync(hf_model)
    with full(device), pytest.raises(LowrollError, match="while loading the model"):
        build(hf_model, "fp8_block", device)

    engine.sleep()
    with nearly_full(device), pytest.raises(LowrollError, match=r"Not enough.*still asleep"):
        engine.wake()
    with full(device), pytest.raises(LowrollError, match=r"while waking.*still asleep"):
        engine.wake()
    with pytest.raises(LowrollError, match="is asleep"):
        sample(engine)
    engine.wake()
    assert engine.version == 0
    assert same_rollouts(sample(engine), before)
