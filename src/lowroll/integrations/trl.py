"""TRL's GRPO on lowroll's rollouts, with their mismatch corrected or removed."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer import TRAINING_ARGS_NAME

from lowroll.engine import Engine, core_of
from lowroll.engine.text import context_length
from lowroll.errors import LowrollError, short_list
from lowroll.integrations.trainer_policy import ReferencePolicy, TrainerPolicy
from lowroll.offpolicy import correct, mismatch
from lowroll.planning import Format, unwrap_model
from lowroll.policy import make_exact, score
from lowroll.policy.lora import LoraPolicy, load_adapters
from lowroll.remote import RemoteEngine
from lowroll.rollout import Rollout, Sampling

__all__ = ["GRPOTrainer"]

_TOKEN_TIS: dict[str, Any] = {"rollout_is": "token", "rollout_is_threshold": 2.0}
_WEIGHTS_KEY = "rollout_weights"


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's trainer, sampling from a lowroll engine. It takes all of TRL's arguments, and these.

    The model may be what `lowroll.lora_policy` gives. On its own engine that is always exact. The
    reference of a KL penalty is the same policy without its adapters, and only those are saved.

    Args:
        engine: a format or a plan, for an engine in this process; or an `Engine`; or what
            `lowroll.connect` gives. It is synced before it samples, whenever a step has been taken.
        correction: keywords of `lowroll.correct`; by default token TIS with a cap of 2. With `{}`
            the mismatch is only logged.
        exact: score with the engine's own kernels, so that there is no mismatch.

    Attributes:
        engine: the engine that samples.
    """

    def __init__(
        self,
        *arguments: Any,
        engine: Format | Engine | RemoteEngine = "fp8_block",
        correction: Mapping[str, Any] | None = None,
        exact: bool = False,
        **options: Any,
    ) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        model = given["model"]
        self._lora_policy = model if isinstance(model, LoraPolicy) else None
        if self._lora_policy:
            exact = _is_on_own_engine(model, engine, exact)
            self._init_on_adapters(model, given)
        else:
            super().__init__(*arguments, **options)
        if correction is None:
            correction = {} if exact else _TOKEN_TIS
        self._correction = dict(correction)
        self._is_exact = exact
        self._synced_step = -1
        self._calls_in_step = 0
        self._check_settings(is_remote=isinstance(engine, RemoteEngine))
        self._sampling = Sampling(
            max_tokens=self.args.max_completion_length,
            temperature=self.args.temperature,
            top_p=self.args.top_p,
            top_k=self.args.top_k or 0,
        )
        self.engine = self._set_up_engine(engine)

    def _init_on_adapters(self, policy: LoraPolicy, given: dict[str, Any]) -> None:
        """Construct TRL's trainer, but hide its `beta`, for which it would load a second model."""
        args = given.get("args") or trl.GRPOConfig(bf16=False, router_aux_loss_coef=0.0)
        settings = ("sync_ref_model", "cast_lm_head_to_fp32", "use_liger_kernel", "fsdp")
        unsupported = {name: getattr(args, name) for name in settings}
        unsupported["peft_config"] = given.get("peft_config")
        _refuse({f"{name} with a lora_policy": value for name, value in unsupported.items()})
        beta, args.beta = args.beta, 0.0
        try:
            super().__init__(**given | {"model": TrainerPolicy(policy), "args": args})
        finally:
            self.beta = args.beta = beta
        self.ref_model = ReferencePolicy(policy) if beta else None

    def _set_up_engine(self, engine: Format | Engine | RemoteEngine) -> Engine | RemoteEngine:
        """Build an engine for a format, and in exact mode put the policy on its kernels."""
        if isinstance(engine, RemoteEngine) or (self._lora_policy and isinstance(engine, Engine)):
            return engine
        model = unwrap_model(self.model)
        if not isinstance(engine, Engine):
            device = self.accelerator.device
            engine = Engine(model, engine, tokenizer=self._tokenizer, device=device)
        if self._is_exact:
            make_exact(model, engine)
        return engine

    def _check_settings(self, is_remote: bool) -> None:
        """Refuse the settings that would be ignored or wrong, before an engine is built."""
        args = self.args
        correct([torch.zeros(1)], [torch.zeros(1)], **self._correction)  # checks its keywords
        unsupported = {
            "use_vllm (pass engine=lowroll.connect(url))": args.use_vllm,
            "rollout_func": self.rollout_func,
            "min_p": args.min_p,
            "repetition_penalty": args.repetition_penalty != 1,
            "generation_kwargs": args.generation_kwargs,
            "DeepSpeed": self.is_deepspeed_enabled,
            "a correction with the loss vespo": self._correction and args.loss_type == "vespo",
        }
        if self._is_exact or self._lora_policy:
            mode = "a lora_policy" if self._lora_policy else "exact"
            unsupported |= {
                "exact with a remote engine": self._is_exact and is_remote,
                "a lora_policy with FSDP": self._lora_policy and self.is_fsdp_enabled,
                f"{mode} with autocast (set bf16=False)": self.accelerator.native_amp,
                f"{mode} with router_aux_loss_coef above 0": self.aux_loss_enabled,
                f"{mode} with a loss that uses entropies": self._entropy_bonus_enabled
                or args.top_entropy_quantile < 1,
            }
        _refuse(unsupported)

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> tuple[list[list[int]], list[list[float]], None]:
        """Sample from the engine, which is first synced if a step has been taken."""
        if images:
            raise LowrollError("lowroll samples from text alone, and these prompts hold images.")
        self._calls_in_step += 1
        if (step := self.state.global_step) != self._synced_step:
            # One rank is enough to sync a remote engine, unless all must gather the weights.
            is_local = isinstance(self.engine, Engine)
            if is_local or self.is_fsdp_enabled or self.is_world_process_zero():
                self.engine.sync(self.model)
            self.accelerator.wait_for_everyone()
            self._synced_step = step
            self._calls_in_step = 0
        rank = self.accelerator.process_index
        seed = hash((self.args.seed, rank, step, self._calls_in_step)) % 2**63
        rollouts = self._sample(prompt_ids, replace(self._sampling, seed=seed))
        return [r.token_ids for r in rollouts], [r.logprobs.tolist() for r in rollouts], None

    def _sample(self, prompts: list[list[int]], sampling: Sampling) -> list[Rollout]:
        """Sample once for each prompt. In a tool loop, a turn ends where the context is full."""
        if not self.tools:
            return self.engine.generate(prompts, **sampling.document())
        # TRL appends the tools' results to the token that it expects a turn to end with.
        sampling = replace(sampling, stop_token_ids=tuple(self.eos_token_ids))
        limit = _max_model_len(self.engine) or context_length(self.model.config.get_text_config())
        by_room = defaultdict[int, list[int]](list)
        for index, ids in enumerate(prompts):
            by_room[max(1, min(sampling.max_tokens, limit - len(ids)))].append(index)
        rollouts = dict[int, Rollout]()
        for room, indices in by_room.items():
            sampled = self.engine.generate(
                [prompts[index] for index in indices],
                first_prompt_index=len(rollouts),
                **replace(sampling, max_tokens=room).document(),
            )
            rollouts.update(zip(indices, sampled, strict=True))
        return [rollouts[index] for index in range(len(prompts))]

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        """Add each token's importance weight to TRL's batch, and log the mismatch."""
        batch = super()._generate_and_score_completions(inputs)
        if "old_per_token_logps" not in batch:  # TRL leaves them out when it trains on-policy
            ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
            attention_mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
            width = batch["completion_ids"].shape[1]
            with torch.no_grad():
                batch["old_per_token_logps"], _, _ = self._get_per_token_logps_and_entropies(
                    self.model, ids, attention_mask, width, self.args.per_device_train_batch_size
                )
        mask = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        compared = (batch["old_per_token_logps"], batch["sampling_per_token_logps"], mask)
        weights, kept, metrics = correct(*compared, **self._correction)
        batch[_WEIGHTS_KEY] = kept * (1.0 if weights is None else weights)
        if mask.any():
            for name, value in (mismatch(*compared) | metrics).items():
                self._metrics["train" if self.model.training else "eval"][name].append(value)
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Compute TRL's loss with weighted advantages, as it is proportional to each token's."""
        weights = inputs[_WEIGHTS_KEY][:, : inputs["completion_ids"].shape[1]]
        advantages = inputs["advantages"].reshape(len(weights), -1)
        weighted = {"advantages": advantages * weights} if self._correction else {}
        return super()._compute_loss(model, inputs | weighted)

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, width: int, *rest: Any, **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Score the last `width` tokens of each row: in exact mode, as the engine drew them."""
        if not self._runs_on_our_kernels(model):
            return super()._get_per_token_logps_and_entropies(
                model, ids, mask, width, *rest, **options
            )
        rollouts = [
            Rollout(
                prompt_ids=row[:-width][attended[:-width]].tolist(),
                # TRL masks some completions whole, and a rollout needs a token.
                token_ids=row[-width:][attended[-width:]].tolist() or [0],
                logprobs=Tensor(),
                sampling=self._sampling,
            )
            for row, attended in zip(ids, mask.bool(), strict=True)
        ]
        padded = pad_sequence(score(model, rollouts), batch_first=True)
        logprobs = torch.nn.functional.pad(padded, (0, width - padded.shape[1]))
        return logprobs, -logprobs.detach(), None  # on average, the second is the entropy

    def _runs_on_our_kernels(self, model: Any) -> bool:
        """Say whether a model is a `lora_policy` or its reference, or the policy in exact mode."""
        if self._lora_policy:
            return True
        return self._is_exact and unwrap_model(model) is unwrap_model(self.model)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Save the model. Of a `lora_policy`, that is its adapters in PEFT's layout."""
        if not self._lora_policy:
            super()._save(output_dir, state_dict)
        elif self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            self._lora_policy.save_pretrained(folder)
            self.processing_class.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Load a checkpoint's weights, which the engine gets before it next samples."""
        if self._lora_policy:
            load_adapters(self._lora_policy, resume_from_checkpoint)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._synced_step = -1

    def _load_best_model(self) -> None:
        if self._lora_policy:
            self._load_from_checkpoint(self.state.best_model_checkpoint)
        else:
            super()._load_best_model()


def _is_on_own_engine(policy: LoraPolicy, engine: object, must_be: bool) -> bool:
    """Say whether an engine holds the very weights that a policy's adapters are on."""
    is_own = isinstance(engine, Engine) and core_of(engine).weights is policy.forward.quantized
    if not is_own and (must_be or not isinstance(engine, Engine | RemoteEngine)):
        other = "" if must_be else ", or what lowroll.connect gives"
        raise LowrollError(f"Give engine= the Engine that this lora_policy was made from{other}.")
    return is_own


def _max_model_len(engine: Engine | RemoteEngine) -> int | None:
    """Return the most tokens that an engine takes in a prompt with its sample, if it says."""
    if isinstance(engine, Engine):
        return core_of(engine).processor.max_model_len
    return engine.max_model_len


def _refuse(unsupported: Mapping[str, object]) -> None:
    """Refuse, by their names, all the settings that are set."""
    if found := [name for name, is_set in unsupported.items() if is_set]:
        raise LowrollError(f"lowroll's GRPOTrainer does not take {short_list(found, len(found))}.")
