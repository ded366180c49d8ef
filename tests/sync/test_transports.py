"""Updates that travel, over HTTP and through a folder: whole, as deltas, and broken on the way."""

import io
import json
import pickle
import random
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import lowroll
from lowroll import Engine, LowrollError
from lowroll.engine import core_of
from lowroll.errors import Unreachable
from lowroll.formats import FORMATS
from lowroll.planning.plan_document import from_document, to_document
from lowroll.sync import Sender, Transport, frames, slots

import families
import folders
import serving
import tiny
from checks import same_rollouts

DOWN = "model.layers.0.mlp.experts.down_proj"
RELEASED = Path(__file__).parents[1] / "release/files"


def policy(seed=0):
    return tiny.model("qwen3_moe", seed)


@torch.no_grad()
def nudged(model, seed):
    """Change one weight in 200, as a small step would."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        chosen = torch.rand(parameter.shape, generator=generator) < 0.005
        chosen &= parameter.abs() < 0.1
        parameter[chosen] *= 0.5
    return model


def matches_a_fresh_load(engine, model, format="fp8"):
    """Say whether an engine samples the same bits as a new one that loads `model`."""
    return same_rollouts(folders.sample(engine), folders.sample(Engine(model, format)))


@pytest.fixture
def engine():
    return Engine(policy(), "fp8")


@pytest.fixture(params=["http", "folder"])
def expose(request, tmp_path):
    """Return a context manager that exposes an engine, and yields a target for `connect`."""

    @contextmanager
    def watched(engine):
        with engine.watch(tmp_path / "updates"):
            yield tmp_path / "updates"

    return serving.served if request.param == "http" else watched


@pytest.mark.parametrize(
    ("expose", "format"),
    [
        # The stream is the same on both, so each format takes turns.
        pytest.param(transport, format, marks=pytest.mark.long if (i + j) % 2 else ())
        for i, transport in enumerate(("http", "folder"))
        for j, format in enumerate(FORMATS)
    ],
    indirect=["expose"],
)
def test_after_any_updates_the_engine_equals_a_fresh_load(expose, format):
    model = tiny.model("qwen3_moe", seed=1, **tiny.GROUPED)
    engine = Engine(tiny.model("qwen3_moe", **tiny.GROUPED), format)
    with expose(engine) as target:
        remote = lowroll.connect(target)
        sent = []
        for version in (1, 2, 3):
            assert remote.sync(nudged(model, version)) == version
            sent.append(remote.last_update)
        assert matches_a_fresh_load(engine, model, format)
    assert [update.delta for update in sent] == [False, True, True]
    assert sent[0].nbytes > engine.plan.bytes_after > 10 * sent[2].nbytes


@pytest.mark.parametrize("model_type", families.params())
def test_every_family_takes_a_delta(model_type):
    model = families.model(model_type, seed=1)
    engine = Engine(families.model(model_type), "fp8")
    assert from_document(json.loads(json.dumps(to_document(engine.plan)))) == engine.plan
    sender = Sender(RecordingTransport(engine, delivers=True))
    for seed in (1, 2):
        sender.sync(nudged(model, seed))
    assert sender.last_update.delta
    assert matches_a_fresh_load(engine, model)


def test_a_connection_offers_only_its_documented_names_and_is_not_pickled(engine, expose):
    with expose(engine) as target:
        remote = lowroll.connect(target)
        remote.sync(policy(1))
    expected = {"sync", "last_update"}
    if isinstance(target, str):
        expected |= {"about", "close", "generate", "sleep", "version", "wake"}
        expected |= {"max_model_len", "max_open_episodes"}
    assert {name for name in dir(remote) if not name.startswith("_")} == expected
    with pytest.raises(LowrollError, match=r"cannot be pickled or copied\. Call lowroll\.connect"):
        pickle.dumps(remote)


def test_a_receiver_that_holds_other_weights_gets_a_full_update(engine, expose):
    with expose(engine) as target:
        first = lowroll.connect(target)
        second = lowroll.connect(target)
        first.sync(policy(1))
        second.sync(policy(2), delta=False)
        first.sync(nudged(policy(1), 0))
    assert not first.last_update.delta
    assert second._sender._snapshot == {}
    assert matches_a_fresh_load(engine, nudged(policy(1), 0))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda t: t.pop(DOWN), "missing: model.layers.0.mlp.experts.0.down_proj"),
        (lambda t: t.update({DOWN: t[DOWN].mT}), f"{DOWN} has the shape"),
        (lambda t: t[DOWN][4, 1, 2].fill_(torch.nan), rf"nan in {DOWN} at \[4, 1, 2\]"),
    ],
)
def test_a_fault_that_the_sender_meets_midway_changes_nothing(
    engine, expose, corrupt, message, monkeypatch
):
    monkeypatch.setattr("lowroll.sync.frames.BUCKET_BYTES", 1000)
    corrupt(tensors := policy(2).state_dict())
    with expose(engine) as target:
        (remote := lowroll.connect(target)).sync(policy(1))
        with pytest.raises(LowrollError, match=message):
            remote.sync(tensors)
        assert matches_a_fresh_load(engine, policy(1))
        with pytest.raises(LowrollError, match=message):
            remote.sync(tensors)
        assert remote.sync(policy(2)) == 2
    assert matches_a_fresh_load(engine, policy(2))


def test_of_two_senders_at_once_one_is_refused(engine, expose, monkeypatch):
    monkeypatch.setattr("lowroll.sync.frames.BUCKET_BYTES", 1000)
    with expose(engine) as target:

        def tensors():
            *most, last = policy(1).state_dict().items()
            yield from most
            if isinstance(target, str):
                serving.eventually(lambda: core_of(engine).receiver.state.busy)
            with pytest.raises(LowrollError, match="Another update is in progress"):
                lowroll.connect(target).sync(policy(2))
            yield last

        assert lowroll.connect(target).sync(tensors()) == 1
    assert matches_a_fresh_load(engine, policy(1))


class RecordingTransport(Transport):
    """A transport within this process, which keeps the last update's bytes."""

    def __init__(self, engine, delivers=False):
        self.receiver = core_of(engine).receiver
        self.delivers = delivers

    def state(self):
        return self.receiver.state

    def plan_document(self):
        return json.loads(self.receiver.plan_document)

    def send(self, update):
        self.stream = b"".join(update.buckets())
        return self.receiver.receive(io.BytesIO(self.stream).read) if self.delivers else 0


def recorded_update(engine, model):
    """Return the bytes of a whole update, without delivering it."""
    transport = RecordingTransport(engine)
    Sender(transport).sync(model)
    return transport.stream


def test_a_sender_writes_the_bytes_that_the_first_release_wrote():
    model = AutoModelForCausalLM.from_pretrained(RELEASED / "model")
    model.model.layers[0].self_attn.q_proj.weight.data[:3].neg_()
    stream = recorded_update(Engine(RELEASED / "model", "fp8"), model)
    assert stream == (RELEASED / "whole.update").read_bytes()


update_head = partial(serving.post_head, "/weights", frames.MEDIA_TYPE)
SEND_AND_DIE = """
import os, socket, sys
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
connection.sendall(sys.stdin.buffer.read())
os.kill(os.getpid(), 9)
"""


def test_200_updates_that_break_each_change_nothing_and_the_next_one_lands(engine):
    models = (policy(1), nudged(policy(1), 0))
    transport = RecordingTransport(engine, delivers=True)
    sender = Sender(transport)
    expected = [folders.sample(Engine(model, "fp8")) for model in models]
    streams = {}  # by whether they are deltas, and by the index of their model
    for index in (0, 1):
        sender.sync(models[index], delta=False)
        streams[False, index] = transport.stream
    sender.sync(models[1])  # gives the sender the copy that deltas are taken from
    for index in (0, 1):
        sender.sync(models[index])
        streams[True, index] = transport.stream
    rng = random.Random(0)
    held = 1  # the index of the model that the engine holds

    with serving.served(engine) as url, httpx2.Client(base_url=url, trust_env=False) as client:

        def post(stream):
            return client.post(
                "/weights", content=bytes(stream), headers={"Content-Type": frames.MEDIA_TYPE}
            )

        def refusals():
            lines = client.get("/metrics").text.splitlines()
            return sum(float(x.split()[1]) for x in lines if '_total{result="refused"}' in x)

        for attempt in range(200):
            stream = streams[rng.random() < 0.5, 1 - held]
            version = engine.version
            # Headers are a small part of the bytes, so the two ends get points of their own.
            anywhere = rng.randrange(len(stream))
            near_the_ends = [rng.randrange(300), len(stream) - rng.randint(1, 60)]
            at = rng.choice([anywhere] * 3 + near_the_ends)
            part = update_head(len(stream)) + stream[:at]
            if attempt % 3 == 0:
                corrupted = bytearray(stream)
                corrupted[at] ^= rng.randrange(1, 256)
                assert post(corrupted).status_code == 400, (attempt, at)
            elif attempt % 3 == 1:
                with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
                    connection.sendall(part)
            else:
                subprocess.run(
                    [sys.executable, "-S", "-c", SEND_AND_DIE, str(client.base_url.port)],
                    input=part,
                )
            serving.eventually(lambda attempt=attempt: refusals() > attempt)
            assert engine.version == version
            assert same_rollouts(folders.sample(engine), expected[held])
            assert post(stream).json() == {"version": version + 1}
            held = 1 - held


def edit_update(stream, edit):
    """Let `edit` change the manifest and the [header, payload] items, and redo the checksums."""
    file = io.BytesIO(stream[len(frames.MAGIC) :])

    def read_header():
        size, _ = struct.unpack("<IQ", file.read(12))
        return json.loads(file.read(size))

    manifest = read_header()
    items = []
    while "digest" not in (header := read_header()):
        items.append([header, np.frombuffer(file.read(header["size"]), np.uint8).copy()])
    edit(manifest, items)
    parts = [frames.MAGIC, frames.encode_header(**manifest)]
    checksums = {}
    for header, payload in items:
        header |= {"checksum": slots.checksum(payload), "size": len(payload)}
        checksums[slots.Slot(header["name"], header["half"], header["expert"])] = header["checksum"]
        parts += [frames.encode_header(**header), payload.tobytes()]
    return b"".join([*parts, frames.encode_header(digest=slots.digest(checksums))])


def expert(items):
    """Find the [header, payload] of the one expert that the edits below change."""
    return next(item for item in items if (item[0]["name"], item[0]["expert"]) == (DOWN, 3))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda m, items: expert(items).__setitem__(1, np.zeros(144 * 136 * 2, np.uint8)),
            "39,168 bytes, where the plan",
        ),
        (
            lambda m, items: items.pop([i is expert(items) for i in items].index(True)),
            rf"missing: {DOWN} \(expert 3\)",
        ),
        (lambda m, items: items.append(expert(items)), r"\(expert 3\) was given twice"),
        (lambda m, items: expert(items)[0].update(expert=5), "Unknown tensor"),
        (lambda m, items: expert(items)[1][-1:].fill(0x7F), r"\(expert 3\) holds NaN codes"),
        (lambda m, items: expert(items)[1][:4].fill(0xFF), "scale that is not positive"),
        (lambda m, items: items[0][1].fill(0xFF), "nan in model.embed_tokens.weight"),
        (lambda m, items: m.update(plan="other"), "another plan"),
        (lambda m, items: m.update(base="other"), "a delta on other weights"),
        (lambda m, items: m.update(format_version=3), "format version 3"),
    ],
)
def test_the_receiver_trusts_no_sender(engine, edit, message):
    stream = edit_update(recorded_update(engine, policy(1)), edit)
    with pytest.raises(LowrollError, match=message):
        core_of(engine).receiver.receive(io.BytesIO(stream).read)
    assert engine.version == 0


def test_a_flipped_byte_is_refused_with_its_tensor_named(engine):
    stream = bytearray(recorded_update(engine, policy(1)))
    stream[stream.index(f'"{DOWN}","half":0,"expert":2'.encode()) + 1000] ^= 1
    with pytest.raises(LowrollError, match=rf"corrupt in {DOWN} \(expert 2\): its bytes fail"):
        core_of(engine).receiver.receive(io.BytesIO(stream).read)


def test_a_sender_that_stalls_blocks_no_rollout_and_is_dropped(engine):
    with serving.served(engine, stall_seconds=1.5) as url:
        remote = lowroll.connect(url)
        with socket.create_connection(("127.0.0.1", httpx2.URL(url).port)) as connection:
            connection.sendall(update_head(1000) + frames.MAGIC)
            assert matches_a_fresh_load(remote, policy())
            assert connection.recv(12) == b"HTTP/1.1 408"
        assert remote.sync(policy(1)) == 1


def test_a_lost_answer_is_not_taken_for_a_failure_nor_sent_again(engine, monkeypatch):
    with serving.served(engine) as url:
        remote = lowroll.connect(url)
        fetch = remote._http.fetch

        def lose_the_answer(path, method="GET", **options):
            answer = fetch(path, method, **options)
            if method == "POST":
                raise Unreachable("lost")
            return answer

        monkeypatch.setattr(remote._http, "fetch", lose_the_answer)
        assert remote.sync(policy(1)) == engine.version == 1


def test_a_folder_needs_one_engine_and_nothing_else_in_it(engine, tmp_path):
    (tmp_path / "plan.json").write_text("mine")
    with pytest.raises(LowrollError, match="holds other files"):
        engine.watch(tmp_path)
    with engine.watch(tmp_path / "updates"):
        remote = lowroll.connect(tmp_path / "updates")
        with pytest.raises(LowrollError, match="Another engine watches"):
            Engine(policy()).watch(tmp_path / "updates")
    for use in (lambda: remote.sync(policy(1)), lambda: lowroll.connect("localhost:8000")):
        with pytest.raises(LowrollError, match="No engine watches the folder"):
            use()


def test_a_remote_sync_aborts_remote_rollouts_on_request(engine):
    with serving.served(engine) as url, ThreadPoolExecutor() as pool:
        remote = lowroll.connect(url)
        running = pool.submit(remote.generate, [[1]] * 8, n=64, max_tokens=500, ignore_eos=True)
        serving.eventually(lambda: core_of(engine).num_sampled_tokens > 100)
        remote.sync(policy(1), running="abort")
        assert {(r.finish_reason, r.version) for r in running.result()[-64:]} == {("abort", 0)}
