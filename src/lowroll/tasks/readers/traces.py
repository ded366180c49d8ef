"""verifiers' traces, in which a conversation is a tree of messages that each hold their tokens."""

from typing import Any

from pydantic import BaseModel, ValidationError

from lowroll.errors import LowrollError


class _Node(BaseModel):
    """A message. `logprobs` has a value for each token that `mask` marks as sampled."""

    parent: int | None = None
    token_ids: list[Any] = []
    mask: list[Any] = []
    logprobs: list[Any] = []


class _Call(BaseModel):
    sampling: dict[str, Any] | None = None


class _Trace(BaseModel):
    nodes: list[_Node]
    calls: list[_Call] = []


def flatten_trace(record: dict[str, Any]) -> dict[str, Any]:
    """Join the messages of a trace's last branch into the record of one rollout."""
    try:
        trace = _Trace.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        raise LowrollError(f"In {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    path = trace.nodes[-1:]
    index = len(trace.nodes) - 1
    while path and (parent := path[-1].parent) is not None:
        if not 0 <= parent < index:
            raise LowrollError(f"The parent of node {index} is {parent}, not an earlier node.")
        path.append(trace.nodes[index := parent])
    path.reverse()
    if path and not any(node.token_ids for node in path):
        raise LowrollError("Its messages have no token_ids. Only verifiers' token client has them.")
    return {
        "prompt_ids": [],
        "token_ids": [token for node in path for token in node.token_ids],
        "mask": [flag for node in path for flag in node.mask],
        "logprobs": [logprob for node in path for logprob in node.logprobs],
        "sampling": trace.calls[-1].sampling if trace.calls else None,
    }
