"""The public `lowroll.run_episodes`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from lowroll.chat import ChatOptions, Tool
from lowroll.engine.prompts import list_prompts
from lowroll.episodes.environments import Message, PerEpisode
from lowroll.episodes.limits import Limits
from lowroll.episodes.openings import Opener
from lowroll.episodes.runner import EpisodeRunner
from lowroll.episodes.samplers import sampler_for
from lowroll.errors import LowrollError, check_integer
from lowroll.rollout import Rollout, check_num_samples, make_sampling
from lowroll.sync import RolloutEngine
from lowroll.utils.isolation import isolated, warn
from lowroll.utils.progress import Advance, ignore_progress


@isolated()
def run_episodes(
    engine: RolloutEngine,
    chats: Iterable[Sequence[Mapping[str, Any]]],
    environment: Callable[[list[Message]], Any] | PerEpisode | None = None,
    *,
    tools: Sequence[Tool] | None = None,
    n: int = 1,
    max_turns: int = Limits.max_turns,
    max_tokens: int = 256,
    max_length: int | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = 0,
    stop: str | Iterable[str] | None = None,
    stop_token_ids: Iterable[int] | None = None,
    include_stop_str_in_output: bool = False,
    min_tokens: int = 0,
    ignore_eos: bool = False,
    skip_special_tokens: bool = True,
    top_logprobs: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    tokenizer: PreTrainedTokenizerBase | None = None,
    first_prompt_index: int = 0,
    timeout: float = Limits.timeout,
    max_tool_output: int = Limits.max_tool_output,
    max_concurrent: int = Limits.max_concurrent,
    progress: Advance | None = None,
    finished: Callable[[int, Rollout], object] | None = None,
) -> list[Rollout]:
    """Sample episodes of several turns. The result is a flat list, a chat's `n` episodes together.

    An episode is one `Rollout`, whose `mask` is true at the sampled tokens. Those are never
    tokenized again. Episodes advance independently, and no result depends on their timing.

    The settings that are not listed here are those of `Engine.generate`, and hold for each turn.
    Only the first can `continue_final_message`.

    Args:
        engine: an `Engine`, or a server that `lowroll.connect` reached.
        chats: the prompts, each a list of messages.
        environment: called with the prompt, once for each episode. What it returns has
            `step(message)`, which takes each of the assistant's messages, and returns the next
            messages, or None to end the episode. Both may be async.
        tools: plain or async functions with type hints and docstrings, which the model may call
            until a turn calls none. With an `environment` they are only shown to the model, so
            JSON schemas will do.
        n: episodes for each chat.
        max_turns: the most turns of the assistant in an episode.
        max_tokens: the most tokens in a turn. One that is cut short is answered like any other.
        max_length: the most tokens in an episode with its prompt, if fewer than the engine takes.
        tokenizer: by default the engine's, or for a server the one that its model's name loads.
        timeout: the seconds that one call of a tool or of the environment may take.
        max_tool_output: the most characters of a tool's result that the model is shown.
        max_concurrent: the most episodes that are open at once, though a chat's `n` always are.
        progress: called with `max_tokens` after each turn. An episode that ends early adds its
            remaining turns, so the total is known beforehand.
        finished: called with an episode's index in the result and its rollout, once it ends.
    """
    check_num_samples(n)
    check_integer("first_prompt_index", first_prompt_index, least=0)
    limits = Limits(
        max_turns=max_turns,
        max_length=max_length,
        timeout=timeout,
        max_tool_output=max_tool_output,
        max_concurrent=max_concurrent,
    )
    sampling = make_sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        stop=stop,
        stop_token_ids=stop_token_ids,
        include_stop_str_in_output=include_stop_str_in_output,
        min_tokens=min_tokens,
        ignore_eos=ignore_eos,
        skip_special_tokens=skip_special_tokens,
        top_logprobs=top_logprobs,
    )
    sampler = sampler_for(engine)
    tokenizer = sampler.tokenizer() if tokenizer is None else tokenizer
    max_length = min(filter(None, [sampler.max_model_len, max_length]), default=None)
    if max_length is None:
        raise LowrollError("The server does not tell how long its context is. Pass max_length=.")
    options = ChatOptions(
        tools=tools,
        chat_template_kwargs=chat_template_kwargs,
        continue_final_message=continue_final_message,
    )
    opener = Opener(tokenizer, max_length, environment, tools, options, limits)
    numbered = enumerate(list_prompts(chats), start=first_prompt_index)
    prompts = [opener.prompt(chat, f"Prompt {index}") for index, chat in numbered]

    runner = EpisodeRunner(
        sampler=sampler,
        opener=opener,
        n=n,
        sampling=sampling,
        limits=limits,
        first_prompt_index=first_prompt_index,
        progress=progress or ignore_progress,
        finished=finished,
    )
    runner.run(prompts)
    if runner.failures:
        index, cause = min(runner.failures.items())
        warn(
            f"{len(runner.failures):,} of {len(runner.rollouts):,} episodes ended with an error. "
            f"The first is episode {index}. {cause}"
        )
    return [runner.rollouts[index] for index in sorted(runner.rollouts)]
