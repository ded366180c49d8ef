"""What a program can see of lowroll, as flat dictionaries of facts.

Only public ways in are used, so the same code describes the release and the present tree.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import sys
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import httpx2
import typer
from transformers import AutoModelForCausalLM

import lowroll
from lowroll.cli import app

PROMPTS = [[1, 2, 3, 4, 5], [7]]
QUICK = ("--limit", 6, "--max-tokens", 4)
RUN = ("train", "run.toml", "steps=1", "mismatch.handling=['tis', 'rejection']", "grpo.kl_coef=0.1")
COMMANDS = {
    "audit": ("audit", "model", *QUICK, "--explain", "--out", "audited"),
    "audit --rollouts": ("audit", "model", "--rollouts", "rollouts.json", "--temperature", 0.5),
    "generate": ("generate", "model", "hi", "--max-tokens", 2, "--experts"),
    "plan --target": ("plan", "model", "--format", "fp8_channel", "--target", "vllm"),
    "plan --max-bytes": ("plan", "model", *QUICK, "--max-bytes", "+10%", "--out", "found.json"),
    "convert": ("convert", "model", "converted", "--format", "fp8_channel"),
    "check": ("check", "checkpoints/fp8", "--against", "runs/full/checkpoints/step-000001"),
    "backends": ("backends", "model", "--target", "vllm"),
    "eval": ("eval", "model", "--data", "sums", *QUICK, "--format", "bf16", "--format", "fp8"),
    "train": (*RUN, "--out", "trained"),
}
WRITTEN = {
    "audit": ["audited/audit.json"],
    "plan --max-bytes": ["found.json"],
    "train": ["trained/run.json", "trained/checkpoints/step-000001/trainer/state.json"],
}
_RETURNS = ("token_ids", "tokens_as_token_ids", "routed_experts", "weight_version")
_SAMPLING = {
    "model": "tiny",
    "max_tokens": 2,
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "seed": 1,
    "stop": ["never"],
    "ignore_eos": True,
    "user": "a",
    "first_prompt_index": 3,
    **{f"return_{name}": True for name in _RETURNS},
}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_TEXT = {**_SAMPLING, "prompt": "hi", "logprobs": 1, "echo": True}
_MESSAGES = [{"role": "user", "content": "hi", "name": "a"}]
_CHAT = {**_SAMPLING, "messages": _MESSAGES, "logprobs": True, "top_logprobs": 1}
_REQUESTS = {
    "GET /health": None,
    "GET /v1/models": None,
    "GET /weights": None,
    "GET /weights/plan": None,
    "POST /weights": {},
    "POST /tokenize": {"model": "tiny", "messages": _MESSAGES},
    "POST /v1/completions": _TEXT,
    "POST /v1/completions streamed": _TEXT | _STREAM,
    "POST /v1/completions refused": _TEXT | {"n": 0},
    "POST /v1/chat/completions": _CHAT | {"max_completion_tokens": 2},
    "POST /v1/chat/completions streamed": _CHAT | _STREAM,
}


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    facts = {f"{name} requires": " ".join(required)}
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            facts[f"{name} at {position}"] = parameter.name
        default = parameter.default
        is_plain = isinstance(default, str | int | float | tuple | None)
        facts[f"{name}({parameter.name})"] = repr(default) if is_plain else True
    return facts


def _members(name, thing):
    """Of a function, a class or an instance."""
    if inspect.isfunction(thing):
        return _parameters(name, thing)
    if isinstance(thing, enum.EnumType):
        facts = {f"{name}.{member.name}": repr(member.value) for member in thing}
        return facts | {f"{name}.{key}": True for key in vars(thing) if key == "value_in"}
    kind = thing if inspect.isclass(thing) else type(thing)
    facts = {name: True}
    if thing is kind and inspect.isfunction(kind.__init__):
        facts |= _parameters(name, kind)
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for key in sorted({*dir(thing), *fields} - set(dir(Exception))):
        if inspect.isfunction(member := getattr(kind, key, None)) and not key.startswith("_"):
            facts |= _parameters(f"{name}.{key}", member)
        elif not key.startswith("_"):
            facts[f"{name}.{key}"] = True
    return facts


def _beside_stand_ins(module):
    """Import a module whose peer is not installed here."""
    verl = mock.MagicMock(**{"CheckpointEngineRegistry.get.side_effect": ValueError})
    trl = mock.Mock(GRPOTrainer=type("GRPOTrainer", (), {}))
    parts = ("", ".checkpoint_engine", ".workers.rollout", ".workers.rollout.replica")
    stand_ins = {"trl": trl} | {f"verl{part}": verl for part in parts}
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module(module)
    finally:
        for name in (*stand_ins, module):
            sys.modules.pop(name, None)


def python_facts(url):
    """Needs the stored files in the working directory, and a server of their model."""
    facts = {}
    for name in lowroll.__all__:
        facts |= _members(name, getattr(lowroll, name))
    for module, names in {
        "lowroll.integrations.trl": ["GRPOTrainer"],
        "lowroll.integrations.verl": ["register", "scaled_fp8_blockwise"],
        "lowroll.integrations.vllm": ["register", "Worker"],
        "lowroll.tasks.arithmetic": ["problems", "is_right"],
    }.items():
        imported = _beside_stand_ins(module)
        for name in names:
            facts |= _members(f"{module}.{name}", getattr(imported, name))

    engine = lowroll.Engine("model", "fp8_tensor", activations="static", calibration=PROMPTS)
    entry = next(entry for entry in engine.plan.entries if entry.scheme)
    with lowroll.connect(url) as remote, engine.watch("watched") as watcher:
        remote.sync(load_policy())
        reached = {
            "engine": engine,
            "engine.stats": engine.stats,
            "engine.calibration": engine.calibration,
            "engine.calibration.scales": engine.calibration.scales,
            "engine.watch()": watcher,
            "entry": entry,
            "entry.piece": entry.pieces[0],
            "entry.scheme": entry.scheme,
            "entry.role": type(entry.role),
            "connect(url)": remote,
            "connect(url).about": remote.about,
            "connect(url).last_update": remote.last_update,
            "connect(folder)": lowroll.connect(Path("watched")),
            "convert()": lowroll.convert("model", "plain", "bf16"),
        }
    for name, thing in reached.items():
        facts |= _members(name, thing)

    package = distribution("lowroll")
    facts |= {f"entry point {p.group} {p.name}": p.value for p in package.entry_points}
    return facts | {f"extra {name}": True for name in package.metadata.get_all("Provides-Extra")}


def load_policy(folder="model"):
    return AutoModelForCausalLM.from_pretrained(folder)


def flag_facts():
    root, facts = typer.main.get_command(app), {}
    for name, command in {"lowroll": root, **root.commands}.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        facts[f"{name} requires"] = sum(p.required for p in command.params)
        for parameter in command.params:
            takes = "nothing" if getattr(parameter, "is_flag", False) else "a value"
            takes += " repeatedly" * (parameter.multiple or parameter.nargs == -1)
            is_argument = parameter in arguments
            for flag in [f"#{arguments.index(parameter)}"] if is_argument else parameter.opts:
                facts[f"{name} {flag}"] = f"takes {takes}; default {parameter.default}"
                if parameter.envvar:
                    facts[f"{name} {flag} variable"] = parameter.envvar
    return facts


def keys_in(value, path):
    """The path to every value of a JSON document. The items of a list share theirs."""
    facts = {path: True}
    if isinstance(value, dict):
        for key, item in value.items():
            facts |= keys_in(item, f"{path}/{'*' if key.startswith('token_id:') else key}")
    for item in value if isinstance(value, list) else ():
        facts |= keys_in(item, f"{path}[]")
    return facts


def document_facts(name, command):
    """The keys that a command prints and writes. `command` runs lowroll with some arguments."""
    result = command(*COMMANDS[name], "--json")
    document = json.loads(result.stdout)
    facts = {"status": result.returncode, "format_version": document["format_version"]}
    facts |= keys_in(document, "")
    for path in WRITTEN.get(name, ()):
        facts |= keys_in(json.loads(Path(path).read_text()), f"{path}:")
    return facts


def setting_facts(run):
    """Each setting of a run, with the value that it had."""
    facts = {}
    for name, value in json.loads((Path(run) / "run.json").read_text())["config"].items():
        own = value if isinstance(value, dict) else {"": value}
        facts |= {f"{name}.{key}".rstrip("."): each for key, each in own.items()}
    return facts


def route_facts(url):
    facts = {}
    for name, body in _REQUESTS.items():
        method, path = name.split()[:2]
        response = httpx2.request(method, url + path, json=body, timeout=300)
        facts[f"{name} status"] = response.status_code
        texts = response.text.removesuffix("data: [DONE]\n\n").split("data: ")
        for text in filter(None, texts):
            facts |= keys_in(json.loads(text), f"{name}:")
    (model,) = httpx2.get(f"{url}/v1/models").json()["data"]
    facts["owned_by"] = model["owned_by"]
    lines = httpx2.get(f"{url}/metrics").text.splitlines()
    types = (line.split()[2:] for line in lines if line.startswith("# TYPE lowroll"))
    return facts | {f"metric {name}": kind for name, kind in types}
