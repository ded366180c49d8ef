"""Rollouts of several turns, joined from calls of `generate` with nothing else of lowroll's."""

from dataclasses import replace

import torch


def joined_turns(engine, prompt, replies, *, seed=0, **settings):
    """Sample a turn after the prompt and after each reply. Return one rollout, and the turns."""
    ids, turns, mask = list(prompt), [], []
    for index, reply in enumerate([[], *replies]):
        (turn,) = engine.generate([ids + reply], seed=seed + index, **settings)
        ids += reply + turn.token_ids
        mask += [False] * len(reply) + [True] * len(turn.token_ids)
        turns.append(turn)
    mask = torch.tensor(mask)

    def spread(name, filler):
        if getattr(turns[0], name) is None:
            return None
        rows = torch.cat([getattr(turn, name) for turn in turns])
        return rows.new_full((len(mask), *rows.shape[1:]), filler).index_put_((mask,), rows)

    joined = replace(
        turns[-1],
        prompt_ids=list(prompt),
        token_ids=ids[len(prompt) :],
        mask=mask,
        logprobs=spread("logprobs", 0),
        top_token_ids=spread("top_token_ids", 0),
        top_logprobs=spread("top_logprobs", -torch.inf),
    )
    return joined, turns
