"""Sync and replay for the families that only servers run. SGLang is a mock here.

test_server_loaders.py gives the same tensors to the servers' own loaders.
"""

import base64
from dataclasses import replace
from functools import partial

import pytest
import served_types
import torch

import lowroll
from lowroll import LowrollError, Rollout
from lowroll.checkpoint.writer.layout import Layout
from lowroll.planning import Role
from lowroll.remote.external import buckets
from lowroll.sync.slots import quantize_to_slots, slots_of, to_shard

import folders
import tiny
from checks import assert_same_tensors
from mock_sglang import MockSglang, running

TABLE = "model.layers.0.mlp.gate.tid2eid"
# The tensors that SGLang fuses only if one call brings both.
PAIRS = (("q_a_proj", "kv_a_proj_with_mqa"), ("attn.wq_a", "attn.wkv"), ("wgate", "wkv"))


class TransformersSglang(MockSglang):
    """The mock, with transformers behind its routes in place of lowroll's engine."""

    def __init__(self, folder, model_type):
        self.hf_model = served_types.model(model_type)
        self.buckets = []
        super().__init__(folder)

    def load(self, folder):
        entries = (e for e in lowroll.plan(folder, "bf16").entries if e.role is not Role.TOWER)
        stored = folders.tensors(folder)
        small = {
            entry.name: stored[entry.pieces[0].name] for entry in entries if not entry.is_matrix
        }
        self.hf_model.load_state_dict(small | folders.matrices(folder), strict=False)

    def load_received(self):
        """Update the checkpoint in place, which leaves any tower as it was."""
        folders.edit_weights(self.folder, lambda weights: weights.update(self.received))
        self.load(self.folder)

    def receive(self, handle):
        before = set(self.received)
        super().receive(handle)
        self.buckets.append(self.received.keys() - before)

    @torch.no_grad()
    def logprobs(self, ids):
        rollout = Rollout(prompt_ids=ids[:1], token_ids=ids[1:], logprobs=None)
        return lowroll.score(self.hf_model, [rollout])[0].tolist()

    def sample(self, ids, settings):
        """Go on with fixed tokens, and give experts as SGLang does: zeros for a dense layer."""
        tokens = list(range(settings["max_new_tokens"]))
        layers = self.hf_model.get_decoder().layers
        routes = torch.zeros(len(ids + tokens) - 1, len(layers), served_types.TOP_K).int()

        def record(index, experts, arguments):
            routes[:, index] = arguments[1]

        hooks = [
            layer.mlp.experts.register_forward_pre_hook(partial(record, index))
            for index, layer in enumerate(layers)
            if hasattr(layer.mlp, "experts")
        ]
        logprobs = self.logprobs(ids + tokens)[-len(tokens) :]
        for hook in hooks:
            hook.remove()
        meta_info = {
            "output_token_logprobs": [[*pair, None] for pair in zip(logprobs, tokens, strict=True)],
            "finish_reason": {"type": "length"},
            "routed_experts": base64.b64encode(routes.numpy().tobytes()).decode(),
        }
        return {"text": "", "meta_info": meta_info}


def converted(hf_model, root):
    return folders.convert(tiny.save(hf_model, root / "source"), root / "fp8", "fp8_block")


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name == "deepseek_v4" else pytest.mark.exhaustive)
        for name in served_types.TYPES
    ]
)
def model_type(request):
    return request.param


def test_an_update_holds_what_convert_writes_and_its_rollouts_replay(
    model_type, tmp_path, monkeypatch
):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    mock = TransformersSglang(converted(served_types.model(model_type), tmp_path), model_type)
    policy = served_types.model(model_type, seed=1)
    with running(mock) as url, lowroll.connect(url, transport="ipc") as remote:
        assert remote.sync(policy) == 1
        (rollout,) = remote.generate([list(range(40, 49))], max_tokens=4)

    # The server's own routes give its logprobs back, and others do not.
    assert torch.allclose(lowroll.score(mock.hf_model, [rollout], replay=True)[0], rollout.logprobs)
    foreign = replace(rollout, experts=(rollout.experts + 1) % served_types.EXPERTS)
    moved = lowroll.score(mock.hf_model, [foreign], replay=True)[0]
    assert (moved - rollout.logprobs).abs().max() > 1e-2

    written = folders.tensors(converted(policy, tmp_path / "new"))
    towers = ("vision_tower.", "mm_projector.")
    written = {name: tensor for name, tensor in written.items() if not name.startswith(towers)}
    assert_same_tensors(mock.received, written)
    pairs = [
        (bucket, name.replace(first, second))
        for bucket in mock.buckets
        for name in bucket
        for first, second in PAIRS
        if f".{first}." in name
    ]
    assert pairs
    assert all(partner in bucket for bucket, partner in pairs)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.exhaustive if name == "kimi_k25" else pytest.mark.long)
        for name in served_types.TYPES
    ],
)
def test_training_with_replay_goes_through_a_server(name, tmp_path, train):
    mock = TransformersSglang(converted(served_types.model(name), tmp_path), name)
    with running(mock) as url:
        settings = (f"rollout.url={url}", "rollout.transport=ipc", "mismatch.handling=replay")
        train(f"model={tmp_path / 'source'}", *settings, "rollout.prompts=1", "eval.every=0")
    assert int(mock.weight_version) >= 2


def test_a_table_of_experts_stays_exact_in_a_stream_and_in_a_folder(tmp_path):
    policy = served_types.model("deepseek_v4", seed=1)
    layout = Layout.load(converted(served_types.model("deepseek_v4"), tmp_path))
    tensors = policy.state_dict()
    entries = slots_of(layout.plan)
    slots = quantize_to_slots(layout.plan, layout.splitter.split(tensors.items()))
    streamed = dict(layout.tensors(to_shard(slot, entries[slot], data) for slot, data in slots))
    (tmp_path / "update").mkdir()
    layout.write(layout.quantize(tensors.items()), tmp_path / "update")
    for sent in (streamed, folders.tensors(tmp_path / "update")):
        table = sent["layers.0.ffn.gate.tid2eid"]
        assert table.dtype == torch.int64
        assert torch.equal(table, tensors[TABLE])
    with pytest.raises(LowrollError, match=r"tid2eid holds expert ids, which torch\.bfloat16 may"):
        list(layout.quantize((tensors | {TABLE: tensors[TABLE].bfloat16()}).items()))
