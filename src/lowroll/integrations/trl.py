"""TRL's GRPO on lowroll's rollouts, with their mismatch corrected or removed."""

from collections.abc import Mapping
from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowroll.engine import Engine
from lowroll.errors import LowrollError, short_list
from lowroll.offpolicy import correct, mismatch
from lowroll.planning import Format, unwrap_model
from lowroll.policy import make_exact, score
from lowroll.remote import Remote
from lowroll.rollout import Rollout, Sampling

__all__ = ["GRPOTrainer"]

_TIS: dict[str, Any] = {"rollout_is": "token", "rollout_is_threshold": 2.0}
_WEIGHTS = "rollout_weights"


class GRPOTrainer(trl.GRPOTrainer):
    """Takes all of TRL's arguments, and these.

    Args:
        engine: a format or a plan, for an engine in this process; or an `Engine`; or what
            `lowroll.connect` gives. It is synced before it samples, whenever a step has been taken.
        correction: keywords of `lowroll.correct`; by default token TIS with a cap of 2. With `{}`
            the mismatch is only logged.
        exact: score with the engine's own kernels, so that there is no mismatch.
    """

    def __init__(
        self,
        *arguments: Any,
        engine: Format | Engine | Remote = "fp8_block",
        correction: Mapping[str, Any] | None = None,
        exact: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._correction = dict(({} if exact else _TIS) if correction is None else correction)
        self._is_exact, self._synced_step, self._calls = exact, -1, (-1, 0)
        self._check(engine)
        args = self.args
        self._sampling = {
            "max_tokens": args.max_completion_length,
            "temperature": args.temperature,
            "top_p": args.top_p,
            "top_k": args.top_k or 0,
        }
        Sampling(**self._sampling)
        if not isinstance(engine, Engine | Remote):
            device = self.accelerator.device
            engine = Engine(
                unwrap_model(self.model), engine, tokenizer=self._tokenizer, device=device
            )
        self.engine = engine
        if exact:
            assert isinstance(engine, Engine)
            make_exact(unwrap_model(self.model), engine)

    def _check(self, engine: object) -> None:
        args, is_remote = self.args, isinstance(engine, Remote)
        correct([torch.zeros(1)], [torch.zeros(1)], **self._correction)
        unsupported = {
            "use_vllm (pass engine=lowroll.connect(url))": args.use_vllm,
            "rollout_func": self.rollout_func,
            "min_p": args.min_p,
            "repetition_penalty": args.repetition_penalty != 1,
            "generation_kwargs": args.generation_kwargs,
            "DeepSpeed": self.is_deepspeed_enabled,
            "a correction with the loss vespo": self._correction and args.loss_type == "vespo",
        }
        if self._is_exact:
            unsupported |= {
                "exact with a remote engine": is_remote,
                "exact with autocast (set bf16=False)": self.accelerator.native_amp,
                "exact with router_aux_loss_coef above 0": self.aux_loss_enabled,
                "exact with a loss that uses entropies": self._entropy_bonus_enabled
                or args.top_entropy_quantile < 1,
            }
        if found := [name for name, is_set in unsupported.items() if is_set]:
            raise LowrollError(
                f"lowroll's GRPOTrainer does not take {short_list(found, len(found))}."
            )

    def _sync(self) -> None:
        """Each rank fills its own engine. One fills a shared one, unless all must gather."""
        if isinstance(self.engine, Engine) or self.is_fsdp_enabled or self.is_world_process_zero():
            self.engine.sync(self.model)
        self.accelerator.wait_for_everyone()

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> tuple[list[list[int]], list[list[float]], None]:
        if images:
            raise LowrollError("lowroll samples from text alone, and these prompts hold images.")
        if (step := self.state.global_step) != self._synced_step:
            self._sync()
            self._synced_step = step
        self._calls = step, self._calls[1] + 1 if self._calls[0] == step else 0
        seed = hash((self.args.seed, self.accelerator.process_index, *self._calls)) % 2**63
        rollouts = self.engine.generate(prompt_ids, seed=seed, **self._sampling)
        return [r.token_ids for r in rollouts], [r.logprobs.tolist() for r in rollouts], None

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if "old_per_token_logps" not in batch:
            ids, attended = (
                torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1)
                for name in ("ids", "mask")
            )
            size, width = self.args.per_device_train_batch_size, batch["completion_ids"].shape[1]
            with torch.no_grad():
                batch["old_per_token_logps"], _, _ = self._get_per_token_logps_and_entropies(
                    self.model, ids, attended, width, size
                )
        mask = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        pair = batch["old_per_token_logps"], batch["sampling_per_token_logps"], mask
        weights, kept, metrics = correct(*pair, **self._correction)
        batch[_WEIGHTS] = kept * (1.0 if weights is None else weights)
        logged = self._metrics["train" if self.model.training else "eval"]
        for name, value in (mismatch(*pair) | metrics).items() if mask.any() else ():
            logged[name].append(value)
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        # These losses are proportional to a token's advantage, so that can carry its weight.
        weights = inputs[_WEIGHTS][:, : inputs["completion_ids"].shape[1]]
        advantages = inputs["advantages"].reshape(len(weights), -1)
        weighted = {"advantages": advantages * weights} if self._correction else {}
        return super()._compute_loss(model, inputs | weighted)

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, width: int, *rest: Any, **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if not self._is_exact or unwrap_model(model) is not unwrap_model(self.model):
            return super()._get_per_token_logps_and_entropies(
                model, ids, mask, width, *rest, **options
            )
        mask, sampling = mask.bool(), Sampling(**self._sampling)
        rollouts = [
            Rollout(
                prompt_ids=row[:-width][own[:-width]].tolist(),
                token_ids=row[-width:][own[-width:]].tolist() or [0],  # TRL masks some whole
                logprobs=Tensor(),
                sampling=sampling,
            )
            for row, own in zip(ids, mask, strict=True)
        ]
        padded = pad_sequence(score(model, rollouts), batch_first=True)
        logprobs = torch.nn.functional.pad(padded, (0, width - padded.shape[1]))
        return logprobs, -logprobs.detach(), None  # on average, the second is the entropy
