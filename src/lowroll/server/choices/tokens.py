"""The choices of /inference/v1/generate."""

import base64
from typing import Any

import numpy as np

from lowroll.rollout import Rollout
from lowroll.server.choices.base import ChoiceBuilder, Logprob, openai_logprob
from lowroll.server.detokenizer import TextDelta


class GenerateChoiceBuilder(ChoiceBuilder):
    """A choice of token ids.

    Its logprobs name each token twice, as `token_id` for clients of vLLM 0.32 and as `token` for
    those of earlier releases.
    """

    def _format(self, delta: TextDelta) -> dict[str, Any]:
        text = {"text": delta.text} if self.body.wants_text else {}
        return {"token_ids": delta.sampled_ids, **text}

    def _format_logprobs(self, delta: TextDelta) -> dict[str, Any]:
        return {"content": [self._position(*each) for each in self._token_logprobs(delta)]}

    def _position(self, sampled: Logprob, top: list[Logprob]) -> dict[str, Any]:
        """Lay out one position. As in vLLM, the sampled token is the first of its top tokens."""
        ranks = {token.id: rank for rank, token in enumerate(top, 1)}
        shown = [sampled, *(token for token in top if token.id != sampled.id)]
        lay_out = openai_logprob if self.body.wants_text else _plain_logprob
        entries = [
            lay_out(token) | {"token_id": token.id, "rank": ranks.get(token.id)}
            for token in shown[: max(1, self.body.top_logprobs)]
        ]
        return entries[0] | {"top_logprobs": entries}

    def _final_fields(self, rollout: Rollout) -> dict[str, Any]:
        starts = [(0, rollout.version), *rollout.later_versions]
        ends = [*(start for start, _ in rollout.later_versions), len(rollout.token_ids)]
        spans = [
            {"version": str(version), "start": start, "end": end}
            for (start, version), end in zip(starts, ends, strict=True)
            if start < end
        ]
        fields = {"stop_reason": self._stop_reason(), "weight_versions": spans}
        return super()._final_fields(rollout) | fields


class RawExpertsChoiceBuilder(GenerateChoiceBuilder):
    """A choice of token ids whose routed experts have the form that verifiers reads."""

    def _format_experts(self, experts: np.ndarray) -> dict[str, Any]:
        narrow = experts.astype(np.min_scalar_type(experts.max(initial=0)))
        return {
            "data": base64.b64encode(narrow.tobytes()).decode(),
            "dtype": narrow.dtype.name,
            "shape": narrow.shape,
            "start": self.body.sampling_params.routed_experts_prompt_start,
        }


def _plain_logprob(token: Logprob) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob}
