"""vLLM's LoRA routes. Adapters load beside those in use, so each set is tried before it serves."""

import re
import secrets
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from lowroll.errors import LowrollError, Unreachable, short_list, short_message
from lowroll.planning import Plan, Role
from lowroll.planning.modules import fold_indices, module_of
from lowroll.remote.external.sync_check import mean_distance
from lowroll.remote.http import HttpClient, NotFound, retry
from lowroll.remote.vllm import adapter_files
from lowroll.weights.lora import Lora, LoraFactors

_ACCEPTED = re.compile(r"lowroll-version-(\d+)-\w+")
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # which --max-lora-rank takes
# A probe has an effect if it moves the logprobs by this many times their noise, and by this much.
_ABOVE_NOISE = 4
_LEAST_EFFECT = 1e-3


class ServedAdapter(NamedTuple):
    """Adapters that a sync has accepted: their version, and the model's name that selects them."""

    version: int
    name: str


@dataclass
class AdapterRoutes:
    """The adapters of one server. No name is used twice, as vLLM's cached prefixes go by it.

    Attributes:
        http: the connection to the server.
        config: the server's `VllmConfig`, which is empty outside its development mode.
        folder: a folder that the server can read too, if one was given.
    """

    http: HttpClient
    config: dict[str, Any]
    folder: Path | None
    _applied: set[str] = field(default_factory=set)  # the kinds of layers that passed their probe
    _kept: list[Path] = field(default_factory=list)

    def accepted(self) -> list[ServedAdapter]:
        """List the adapters that syncs have left in the server. The last is the one in use."""
        if self.config and not self.config.get("lora_config"):
            return []
        names = (card["id"] for card in self.http.fetch("/v1/models")["data"])
        found = filter(None, map(_ACCEPTED.fullmatch, names))
        return sorted(ServedAdapter(int(match[1]), match[0]) for match in found)

    def check_server(self, lora: Lora) -> None:
        """Refuse a server that cannot load these adapters, naming each setting that it lacks."""
        lacking = []
        try:
            self.http.post("/v1/unload_lora_adapter", {"lora_name": ""})
        except NotFound:
            lacking.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        except Unreachable:
            raise
        except LowrollError:  # The route is there, and refuses the empty name.
            pass
        settings = self.config.get("lora_config")
        if self.config and not settings:
            lacking.append("--enable-lora")
        if self.config and _rank_of(lora) > (settings or {}).get("max_lora_rank", 16):
            lacking.append(_rank_flag(lora))
        if lacking:
            raise LowrollError(
                f"{self.http.url} cannot take these adapters. Start it with {' '.join(lacking)}."
            )
        if not (self.folder or self.http.is_loopback):
            raise LowrollError(
                f"{self.http.url} reads adapters from disk. Connect with a folder= that both sides "
                "see at the same path."
            )

    def check_applied(self, lora: Lora, plan: Plan, logprobs: Callable[[str], Tensor]) -> None:
        """Refuse adapters on a kind of layer that vLLM would load without a word, and not apply.

        Once for each kind, large random adapters on it alone must change the server's logprobs.
        """
        kinds: dict[str, dict[str, LoraFactors]] = defaultdict(dict)
        for name, factors in lora.factors.items():
            if (kind := module_of(fold_indices(name))) not in self._applied:
                kinds[kind][name] = factors
        if not kinds:
            return
        with self.on_trial(_probe(next(iter(kinds.values())), 0.0), plan) as (name, _):
            bare = logprobs(name)
            least = _ABOVE_NOISE * mean_distance(bare, logprobs(name)) + _LEAST_EFFECT
        for kind, members in kinds.items():
            with self.on_trial(_probe(members, 1.0), plan) as (name, _):
                if mean_distance(logprobs(name), bare) > least:
                    self._applied.add(kind)
        if ignored := [kind for kind in kinds if kind not in self._applied]:
            raise LowrollError(
                f"{self.http.url} loads adapters on {short_list(ignored)}, and does not apply "
                "them. Leave those layers out of the targets, or add them to its "
                "--lora-target-modules if it has that."
            )

    @contextmanager
    def on_trial(self, lora: Lora, plan: Plan) -> Iterator[tuple[str, Path]]:
        """Load adapters under a name that no client samples from. Yield it, and their folder."""
        name = f"lowroll-trial-{secrets.token_hex(4)}"
        with self._written(lora, plan) as path:
            try:
                self._load(name, path, lora, plan)
                yield name, path
            finally:
                self._discard(name)

    def accept(self, path: Path, lora: Lora, plan: Plan, version: int) -> ServedAdapter:
        """Load adapters that are `on_trial` as the version in use, and unload the older ones.

        vLLM reads a folder again when its requests need adapters that it has evicted, so the
        previous version's stays too.
        """
        older = self.accepted()
        new = ServedAdapter(version, f"lowroll-version-{version}-{secrets.token_hex(4)}")
        self._kept.append(path)
        try:
            self._load(new.name, path, lora, plan)
        except LowrollError:  # If only the answer was lost, the adapters are in use.
            if new not in retry(self.accepted):
                self._kept.pop()
                raise
        for each in older:
            self._discard(each.name)
        while len(self._kept) > 2:
            shutil.rmtree(self._kept.pop(0), ignore_errors=True)
        return new

    def unload_all(self) -> None:
        """Leave the server with its weights alone. The adapters in use go last."""
        for each in self.accepted():
            self.http.post("/v1/unload_lora_adapter", {"lora_name": each.name})

    def _discard(self, name: str) -> None:
        """Unload adapters that nobody samples from, so that a failure to do so harms nothing."""
        with suppress(LowrollError):
            self.http.post("/v1/unload_lora_adapter", {"lora_name": name})

    @contextmanager
    def _written(self, lora: Lora, plan: Plan) -> Iterator[Path]:
        """Write adapters into a new folder, which is removed afterwards unless it is accepted."""
        path = None
        try:
            try:
                if self.folder:
                    self.folder.mkdir(parents=True, exist_ok=True)
                path = Path(tempfile.mkdtemp(prefix="lowroll-adapters-", dir=self.folder))
                if self.folder:
                    path.chmod(self.folder.stat().st_mode)
                adapter_files.write_adapters(path, lora, plan)
            except (OSError, SafetensorError) as error:
                where = self.folder or tempfile.gettempdir()
                message = f"Cannot write the adapters in {where}: {short_message(error)}"
                raise LowrollError(message) from error
            yield path
        finally:
            if path and path not in self._kept:
                shutil.rmtree(path, ignore_errors=True)

    def _load(self, name: str, path: Path, lora: Lora, plan: Plan) -> None:
        body: dict[str, Any] = {"lora_name": name, "lora_path": str(path)}
        if adapter_files.takes_stacks(plan):  # for a server with --enable-mixed-moe-lora-format
            body["is_3d_lora_weight"] = True
        try:
            self.http.post("/v1/load_lora_adapter", body)
        except NotFound as error:
            raise LowrollError(
                f"{self.http.url} does not see {path}. Connect with a folder= that both sides see "
                "at the same path."
            ) from error
        except LowrollError as error:
            # Outside its development mode, a server tells its settings only now.
            remedies = {"max_lora_rank": _rank_flag(lora), "LoRA is not enabled": "--enable-lora"}
            if flag := next((f for sign, f in remedies.items() if sign in str(error)), None):
                message = f"{self.http.url} cannot take these adapters. Start it with {flag}."
                raise LowrollError(message) from error
            stacks = (entry.name for entry in plan.entries if entry.role is Role.EXPERTS)
            if type(error) is LowrollError and not lora.factors.keys().isdisjoint(stacks):
                raise LowrollError(
                    f"{error!s:.500} vLLM takes adapters on the experts of only some models. If "
                    "this is none of them, leave the experts out of the targets."
                ) from error
            raise


def _rank_of(lora: Lora) -> int:
    return max(each.rank for each in lora.factors.values())


def _rank_flag(lora: Lora) -> str:
    rank = _rank_of(lora)
    if enough := next((each for each in _RANKS if each >= rank), None):
        return f"--max-lora-rank {enough}"
    raise LowrollError(f"The adapters have the rank {rank}, and vLLM takes at most {_RANKS[-1]}.")


def _probe(like: dict[str, LoraFactors], scale: float) -> Lora:
    """Draw adapters of these shapes, whose outputs are `scale` times as large as their inputs."""
    generator = torch.Generator().manual_seed(0)
    factors = {}
    for name, each in like.items():
        a, b = (torch.randn(x.shape, generator=generator, device="cpu") for x in (each.a, each.b))
        factors[name] = LoraFactors(a, b, scale / (each.rank * a.shape[-1]) ** 0.5)
    return Lora(factors)
