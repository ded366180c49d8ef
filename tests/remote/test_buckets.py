"""Buckets, checksums and the choice of a transport, without a server."""

import base64
import pickle
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowroll import LowrollError
from lowroll.checkpoint import TensorHeader
from lowroll.compat.releases import VllmRelease
from lowroll.remote.external import buckets
from lowroll.remote.external.checksums import ChecksumCheck
from lowroll.remote.external.updater import SyncOptions
from lowroll.remote.vllm import transports
from lowroll.remote.vllm.updater import VllmUpdater

CPU = torch.device("cpu")


def fill(tensors, alignment=1):
    headers = {name: TensorHeader(name, t.dtype, tuple(t.shape)) for name, t in tensors.items()}
    return buckets.fill_buckets(tensors.items(), headers, CPU, alignment)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]), st.integers(1, 90)
        ),
        min_size=1,
        max_size=30,
    ),
    st.sampled_from([1, 16]),
)
def test_a_server_that_knows_only_types_and_shapes_finds_every_tensor(specs, alignment):
    tensors = {
        f"layers.{index // 3}.m{index}.weight": (torch.rand(size) * 200).to(dtype)
        for index, (dtype, size) in enumerate(specs)
    }
    found = {}
    with mock.patch.object(buckets, "BUCKET_BYTES", 400):
        for bucket in fill(tensors, alignment):
            end = 0
            for header in bucket.headers:
                start = end + -end % alignment
                end = start + header.nbytes
                found[header.name] = bucket.data[start:end].view(header.dtype)
            assert end == len(bucket.data)
            assert end <= 400 or len({name.split(".")[1] for name in bucket.names}) == 1
    assert list(found) == list(tensors)
    assert all(torch.equal(found[name], tensors[name]) for name in tensors)


def test_a_layers_attention_is_never_split_between_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1000)
    names = [f"layers.{n}.self_attn.{m}.weight" for n in range(3) for m in ("q_a", "kv_a")]
    filled = fill({name: torch.zeros(80) for name in names})
    assert [bucket.names for bucket in filled] == [names[:2], names[2:4], names[4:]]


def test_only_two_buckets_exist_at_once_however_slow_the_server(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)
    alive = weakref.WeakSet()
    counts = []

    def send(bucket):
        time.sleep(0.005)

    def counted(filled):
        for bucket in filled:
            alive.add(bucket.buffer)
            counts.append(len(alive))
            yield bucket

    tensors = {f"layers.{n}.m.weight": torch.zeros(20) for n in range(8)}
    transport = SimpleNamespace(device=CPU, send=send)
    assert buckets.send_buckets(counted(fill(tensors)), transport) == 8 * 80
    assert max(counts) == 2


def sync(check, value, *replicas):
    """Send one matrix that is filled with `value`, and report these checksums by name."""
    list(check.watch(fill({"model.layers.0.o_proj.weight": torch.full((4,), value).bfloat16()})))
    keyed = ({("tp0", f"model.layers.0.{n}"): c for n, c in each.items()} for each in replicas)
    check.verify(dict(enumerate(keyed)))


def test_checksums_must_change_with_the_bytes_and_agree_between_replicas():
    check = ChecksumCheck("the server")
    old = {"o_proj.weight": "a", "experts.w2_weight": "b"}
    sync(check, 1.0, old, old | {"experts.w2_weight": "others"})
    sync(check, 1.0, old, old)
    with pytest.raises(LowrollError, match=r"replica 1 holds the old weights in layers\.0\."):
        sync(check, 2.0, old | {"o_proj.weight": "c"}, old)
    with pytest.raises(LowrollError, match=r"replicas differ in model\.layers\.0\.o_proj"):
        sync(check, 2.0, old | {"o_proj.weight": "c"}, old | {"o_proj.weight": "d"})


def vllm(version="0.32.0", backend="lowroll", transport=None):
    """Make the updater of a mock of vLLM on one GPU, which is called `theirs`."""
    config = {
        "device_config": {"device": "cuda"},
        "weight_transfer_config": {"backend": backend},
        "parallel_config": {"worker_extension_cls": "lowroll.integrations.vllm.Worker"},
    }
    http = mock.Mock(url="the server")
    http.fetch.return_value = {"version": version, "vllm_config": config}
    http.post.return_value = {"results": [{"gpu": "theirs", "error": ""}]}
    return VllmUpdater(http, None, SyncOptions(None, None, None, transport, True), None)


@pytest.mark.parametrize(
    ("lacking", "our_gpu", "chosen", "warning"),
    [
        ("", "ours", "broadcast", None),
        ("", "theirs", "http", "transport='ipc'"),
        ("the vllm package", "ours", "http", "NCCL needs the vllm package"),
    ],
)
def test_nccl_is_chosen_where_it_can_run(monkeypatch, recwarn, lacking, our_gpu, chosen, warning):
    monkeypatch.setattr(transports, "lacks_for_nccl", lambda: lacking)
    monkeypatch.setattr(transports, "gpu_uuid", lambda index: our_gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert vllm()._transport_name == chosen
    assert [warning in str(each.message) for each in recwarn] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"version": "0.23.0"}, "vLLM 0.23.0. That needs 0.24 or later"),
        ({"version": "dev"}, "That needs 0.24 or later"),
        ({"backend": None}, "with neither of vLLM's own backends"),
        ({"backend": "nccl", "transport": "ipc"}, "takes only the transport broadcast"),
    ],
)
def test_a_server_that_cannot_take_the_update_is_refused(server, message):
    with pytest.raises(LowrollError, match=message):
        vllm(**server)._check_server()


def test_a_release_from_the_future_is_tried_with_a_warning():
    VllmRelease.parse("0.36.2.post1+cu130").check_known()
    with pytest.warns(UserWarning, match="vLLM 0.37.0 is taken to update its weights as 0.36"):
        VllmRelease.parse("0.37.0rc1").check_known()


@pytest.mark.parametrize(
    ("version", "at_init", "in_request"),
    [
        ("0.24.0", {}, {"packed": True, "tensor_sizes": [4, 6]}),
        ("0.32.0", {"packed": True}, {"tensor_sizes": [4, 6]}),
        ("0.36.0", {"packed": True}, {"chunk_capacity": 2**40, "last": True}),
    ],
)
def test_ipc_sends_each_release_its_own_fields(monkeypatch, version, at_init, in_request):
    """The GPUs are mocks."""
    monkeypatch.setattr(transports, "resolve_device", lambda name: CPU)
    monkeypatch.setattr(transports, "gpu_uuid", "GPU-{}".format)
    monkeypatch.setattr(transports, "reduce_tensor", lambda copy: (None, copy))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: device.index)
    monkeypatch.setattr(torch, "cuda", mock.Mock())
    session = mock.Mock(release=VllmRelease.parse(version))
    transport = transports.IpcTransport(session, [2, 3])
    (bucket,) = fill({"scale": torch.tensor(1.0), "codes": torch.ones(2, 3, dtype=torch.uint8)})
    transport.send(bucket)
    session.init_backend.assert_called_once_with("ipc", at_init)
    (sent,) = session.load_bucket.call_args.args
    handles = base64.b64encode(pickle.dumps({"GPU-2": 2, "GPU-3": 3})).decode()
    tensors = {"names": ["scale", "codes"], "dtype_names": ["float32", "uint8"]}
    assert sent == tensors | {"shapes": [[1], [2, 3]], "ipc_handles_pickled": handles} | in_request
