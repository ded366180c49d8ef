"""A stand-in for SGLang's server, on loopback, with lowroll's engine behind its routes."""

import base64
import json
import pickle
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from lowroll import Engine, Rollout


class HangUp(Exception):
    """An error by which a hook closes the connection without an answer."""


class Busy(Exception):
    """An error by which a hook answers with the status that is its argument."""


def fail_once(path, error):
    """Make a hook, which raises `error` at the first request to `path`."""
    errors = [error]

    def hook(called, body):
        if called == path and errors:
            raise errors.pop()

    return hook


class MockSglang:
    """The server's state and its answers.

    Attributes:
        weight_version: the version of its weights, which may be any text.
        calls: the paths that were posted to.
        info: its answer to /server_info.
        received: the tensors that have come in buckets.
        asleep: the parts of its memory that have been released.
        before, after: hooks, which see each POST's path and body, and may raise.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.load(folder)
        self.weight_version = "default"
        self.calls = []
        self.received = {}
        self.asleep = set()
        self.is_paused = self.is_updating = False
        self.info = {"version": "1.0.1", "tp_size": 1, "device": "cpu"}
        self.info["enable_return_routed_experts"] = True
        self.before = self.after = lambda path, body: None

    def answer(self, path, body):
        """Return the JSON that SGLang would answer a request with."""
        needs = {"/generate": {"weights", "kv_cache"}, "/update_weights_from_tensor": {"weights"}}
        if self.asleep & needs.get(path, set()):
            raise ValueError("its memory is released")
        if self.is_paused and path == "/generate":
            raise ValueError("it is paused, and would never answer")
        match path:
            case "/v1/models":
                return {"data": [{"id": "tiny", "owned_by": "sglang", "max_model_len": 100}]}
            case "/server_info":
                return self.info
            case "/model_info":
                return {"model_path": str(self.folder), "weight_version": self.weight_version}
            case "/tokenize" if "messages" in body:
                return {"tokens": self.chat_ids(body)}
            case "/tokenize":
                special = body["add_special_tokens"]
                return {"tokens": self.tokenizer.encode(body["prompt"], add_special_tokens=special)}
            case "/generate" if "logprob_start_len" in body:
                return self.prompt_logprobs(body["input_ids"])
            case "/generate":
                return list(map(self.sample, body["input_ids"], body["sampling_params"]))
            case "/update_weights_from_disk":
                self.load(body["model_path"])
                self.weight_version = body["weight_version"]
            case "/pause_generation" | "/continue_generation":
                self.is_paused = path == "/pause_generation"
            case "/begin_weight_update" | "/end_weight_update":
                if self.is_updating == (path == "/begin_weight_update"):
                    raise ValueError("an update is open, or none is")
                self.is_updating = not self.is_updating
            case "/update_weights_from_tensor":
                self.receive(body["serialized_named_tensors"][0])
            case "/flush_cache":
                self.load_received()
            case "/release_memory_occupation":
                self.asleep |= set(body["tags"])
            case "/resume_memory_occupation":
                self.asleep -= set(body["tags"])
            case "/update_weight_version":
                self.weight_version = body["new_version"]
        return {"success": True}

    def chat_ids(self, body):
        continues = body.get("continue_final_message", False)
        return self.tokenizer.apply_chat_template(
            body["messages"],
            tools=body.get("tools"),
            add_generation_prompt=not continues,
            continue_final_message=continues,
            **body.get("chat_template_kwargs", {}),
        )["input_ids"]

    def load(self, folder):
        self.engine = Engine(folder, tokenizer=self.tokenizer)

    def receive(self, handle):
        bucket = pickle.loads(base64.b64decode(handle))  # which this test's own process wrote
        for meta in bucket["metadata"]:
            data = bucket["flattened_tensor"][meta.start_idx : meta.end_idx]
            self.received[meta.name] = data.view(meta.dtype).view(meta.shape).clone()

    def load_received(self):
        folder = self.folder.with_name("received")
        folder.mkdir(exist_ok=True)
        shutil.copy(self.folder / "config.json", folder)
        save_file(self.received, folder / "model.safetensors")
        self.load(folder)

    def logprobs(self, ids):
        """Score each of the tokens but the first."""
        rollout = Rollout(prompt_ids=ids[:1], token_ids=ids[1:], logprobs=None)
        ((rows, _),) = self.engine.evaluate([rollout])
        return rows[range(len(rows)), ids[1:]].tolist()

    def prompt_logprobs(self, ids):
        logprobs = [None, *self.logprobs(ids)]
        scored = [[logprob, token, None] for logprob, token in zip(logprobs, ids, strict=True)]
        return {"meta_info": {"input_token_logprobs": scored}}

    def sample(self, ids, settings):
        (rollout,) = self.engine.generate(
            [ids],
            max_tokens=settings["max_new_tokens"],
            temperature=settings["temperature"],
            seed=settings["sampling_seed"],
            ignore_eos=settings["ignore_eos"],
            skip_special_tokens=settings.get("skip_special_tokens", True),
        )
        first, last = rollout.experts.int().unbind(1)  # the layer between them is dense
        experts = torch.stack([first, 0 * first, last], 1).numpy().tobytes()
        pairs = zip(rollout.logprobs.tolist(), rollout.token_ids, strict=True)
        meta_info = {
            "output_token_logprobs": [[*pair, None] for pair in pairs],
            "finish_reason": {"type": rollout.finish_reason},
            "routed_experts": base64.b64encode(experts).decode(),
        }
        return {"text": rollout.text, "meta_info": meta_info}


@contextmanager
def running(mock):
    """Serve a mock on loopback, and yield its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/ready":
                self.reply(mock.answer(self.path, None))
            elif mock.info["version"] == "0.5.12":
                self.reply({}, 404)
            else:
                self.reply({}, 503 if mock.is_paused else 200)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            mock.calls.append(self.path)
            try:
                mock.before(self.path, body)
                answer = mock.answer(self.path, body)
                mock.after(self.path, body)
            except HangUp:
                return
            except Busy as busy:
                self.reply({"message": "busy"}, *busy.args)
                return
            except ValueError as error:
                self.reply({"success": False, "message": str(error)}, 400)
                return
            self.reply(answer)

        def reply(self, answer, status=200):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
