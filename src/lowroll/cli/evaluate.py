"""The command `lowroll eval`, and the tables that it prints."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from lowroll.cli import options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.cli.devices import choose_device
from lowroll.errors import LowrollError, check_choice, short_list

FORMAT_VERSION = 1
_DEFAULT_OUT = Path("lowroll-eval")


def evaluate(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL|URL", help="A Hub name, a folder or a server.")],
    task: Annotated[str, Option(help="gsm8k, unless --prompts gives your own.")] = "gsm8k",
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            help=f"{options.FORMATS}, bf16 or a plan's .json. Repeatable; the first is the "
            "baseline. By default, as stored.",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="Holds train.jsonl and test.jsonl. By default, the Hub's."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Ask only this many, from the top.")] = None,
    fixed_shots: Annotated[
        bool, Option("--fixed-shots", help="Always the same five examples, which are then cached.")
    ] = False,
    prompts: options.PromptFile = None,
    column: options.Column = None,
    answer_column: Annotated[
        str | None, Option(metavar="NAME", help="The column that the reward takes as the answer.")
    ] = None,
    rewards: Annotated[
        list[str] | None,
        Option(
            "--reward",
            metavar="FILE.py:NAME",
            help="A function in lowroll's, verl's or TRL's form. Repeatable; the scores add up.",
        ),
    ] = None,
    reward_weights: Annotated[
        list[float] | None, Option("--reward-weight", help="Multiplies a reward. Repeatable.")
    ] = None,
    reward_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="More arguments for the rewards.")
    ] = None,
    reward_workers: Annotated[
        int, Option(min=1, max=1024, help="The most processes for a reward.")
    ] = 8,
    reward_timeout: Annotated[
        float, Option(min=0.001, max=86_400, help="The most seconds for a call of a reward.")
    ] = 300,
    reward_on_timeout: Annotated[
        float | None, Option(help="The score of a slower call. By default it is an error.")
    ] = None,
    raw: options.Raw = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    continue_final_message: options.ContinueFinalMessage = False,
    filter_overlong_prompts: Annotated[
        bool, Option("--filter-overlong-prompts", help="Skip prompts that do not fit the context.")
    ] = False,
    stop: options.Stop = None,
    keep_special_tokens: options.KeepSpecialTokens = False,
    max_tokens: options.MaxTokens = 256,
    adapter: options.Adapter = None,
    activations: options.Activations = None,
    kv_format: options.KvFormat = "bf16",
    calibration: options.Calibration = None,
    keep: options.Keep = None,
    quantize_head: options.QuantizeHead = False,
    device: options.Device = "cpu",
    api_key: options.ApiKey = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where answers are kept.")] = _DEFAULT_OUT,
    as_json: options.Json = False,
) -> None:
    """Measure accuracy, and how it differs between formats. The same command resumes a run."""
    check_choice("task", task, ["gsm8k"])
    if prompts:
        _only_with("GSM8K, not with --prompts", data=data, fixed_shots=fixed_shots)
        if not rewards:
            raise LowrollError("--prompts needs a --reward, such as rewards.py:score.")
    else:
        _only_with(
            "--prompts",
            reward=rewards or reward_weights or reward_kwargs,
            column=column,
            answer_column=answer_column,
            raw=raw,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            filter_overlong_prompts=filter_overlong_prompts,
            stop=stop,
            no_skip_special_tokens=keep_special_tokens,
        )
    from lowroll.analysis import evaluation
    from lowroll.planning import Precision
    from lowroll.remote import is_url
    from lowroll.rewards.scoring import CustomReward
    from lowroll.rollout import Sampling
    from lowroll.tasks import gsm8k
    from lowroll.tasks.encoding import PromptEncoder
    from lowroll.tasks.problems import bind_problems, encode_problems, read_dataset

    Sampling(max_tokens=max_tokens, stop=tuple(stop or ()))  # refuses bad values
    with ExitStack() as stack:
        eval_task: evaluation.EvalTask
        if prompts and rewards:
            chat = options.chat_options(chat_template_kwargs, continue_final_message)
            dataset = read_dataset(prompts, column, answer_column, chat)
            reward = CustomReward(
                rewards,
                weights=reward_weights or (),
                options=options.json_object("--reward-kwargs", reward_kwargs),
                workers=reward_workers,
                timeout=reward_timeout,
                on_timeout=reward_on_timeout,
            )
            stack.enter_context(closing(reward))
            problems = bind_problems([dataset], reward, answer_column)[0][:limit]
            if is_url(model):
                _only_with("a local model", filter_overlong_prompts=filter_overlong_prompts)
            else:
                encoder = PromptEncoder(model, max_tokens, raw)
                flag = "--filter-overlong-prompts"
                (problems,) = encode_problems([problems], encoder, filter_overlong_prompts, flag)
            sampling = {"max_tokens": max_tokens, "stop": stop}
            sampling["skip_special_tokens"] = not keep_special_tokens
            eval_task = evaluation.RewardTask(problems, reward, raw, **sampling)
        else:
            asked = gsm8k.load("test", data)[:limit]
            texts = gsm8k.few_shot_prompts(asked, gsm8k.load("train", data), fixed_shots)
            eval_task = evaluation.Gsm8kTask(asked, texts, max_tokens)

        sets_precision = activations or keep or calibration or kv_format != "bf16"
        if is_url(model):
            if formats or sets_precision or quantize_head or adapter or device != "cpu":
                raise LowrollError(
                    "A server's format is settled when it starts, so give none here."
                )
            models = [evaluation.served_model(model, api_key)]
        else:
            device = choose_device(context, device)
            precision = Precision(
                activations=activations, keep=keep, quantize_head=quantize_head, kv_format=kv_format
            )
            calibration_ids = calibration_prompts(model, calibration, None, activations, kv_format)
            compared = list(dict.fromkeys(formats or ()))
            models = [
                evaluation.local_model(
                    model, format, precision, calibration_ids, device, adapter, compared
                )
                for format in compared or (None,)
            ]
            if sets_precision and all(each.format.partition("+")[0] == "bf16" for each in models):
                raise LowrollError(
                    "Those options apply to quantized formats; give one with --format."
                )
        with terminal.stage_bars() as progress:
            results = evaluation.evaluate(models, eval_task, out, progress)

    count = len(eval_task.questions)
    if as_json:
        header = {"format_version": FORMAT_VERSION, "model": models[0].name, "task": eval_task.name}
        header |= {"questions": count, "fixed_shots": fixed_shots, "max_tokens": max_tokens}
        header |= {"adapter": str(adapter)} if adapter else {}
        terminal.echo_json({**header, "results": results})
        return
    if prompts:
        terminal.echo(f"\n{prompts}, {count:,} prompts: greedy, ± one standard error\n")
        _print_rewards(results)
    else:
        terminal.echo(f"\nGSM8K, {count:,} questions: exact match in %, ± one standard error\n")
        _print_accuracies(results, list(gsm8k.FILTERS))
    terminal.echo_err(f"\nAnswers: {out}")


def _only_with(context: str, **flags: object) -> None:
    """Refuse whichever of these flags were given, as they apply only in another context."""
    if given := [f"--{name.replace('_', '-')}" for name, value in flags.items() if value]:
        raise LowrollError(f"Give {short_list(given)} only with {context}.")


def _print_accuracies(results: list[dict[str, Any]], metrics: list[str]) -> None:
    """Print a row for each format, with each metric in %."""
    against = _baseline_title(results)
    rows = [["format", *(title for metric in metrics for title in (metric, *against))]]
    for result in results:
        rows.append([result["format"]])
        for metric in metrics:
            rows[-1] += _cells(result[metric], against, scale=100, digits=1)
    terminal.echo_table(rows, numeric=range(1, len(rows[0])))


def _print_rewards(results: list[dict[str, Any]]) -> None:
    """Print the means over all prompts, and over each data source if there are several."""
    against = _baseline_title(results)
    rows = [["data source", "score", "format", "mean", *against]]
    sections = [("all", results)]
    if len(sources := results[0]["data_sources"]) > 1:
        sections += [(s, [result["data_sources"][s] for result in results]) for s in sources]
    for source, summaries in sections:
        for metric in dict.fromkeys(key for summary in summaries for key in summary["scores"]):
            for result, summary in zip(results, summaries, strict=True):
                if metric in summary["scores"]:
                    cells = _cells(summary["scores"][metric], against, scale=1, digits=3)
                    rows.append([source or "all", metric, result["format"], *cells])
    terminal.echo_table(rows, numeric=range(3, len(rows[0])))


def _baseline_title(results: list[dict[str, Any]]) -> list[str]:
    """Return the title of the column of differences, which one format alone does not get."""
    return [f"against {results[0]['format']}"] if len(results) > 1 else []


def _cells(summary: dict[str, Any], against: list[str], scale: int, digits: int) -> list[str]:
    """Format a mean, and its difference from the baseline's if there is a column for that."""

    def format_mean(mean: dict[str, Any], sign: str = "") -> str:
        error = "" if mean["stderr"] is None else f" ± {scale * mean['stderr']:.{digits}f}"
        return f"{scale * mean['value']:{sign}.{digits}f}{error}"

    change = ""
    if difference := summary["difference"]:
        counts = f"({difference['gained']} gained, {difference['lost']} lost)"
        change = f"{format_mean(difference, '+')} {counts}"
    return [format_mean(summary), change] if against else [format_mean(summary)]
