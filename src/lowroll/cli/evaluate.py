"""`lowroll eval`."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from lowroll.cli import eval_tables, options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.errors import LowrollError, check_choice, short_list

if TYPE_CHECKING:
    from lowroll.analysis.evaluation import Contender, Exam, Scores

FORMAT_VERSION = 1


def evaluate(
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
    device: options.Device = "cpu",
    api_key: options.ApiKey = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where answers are kept.")] = Path(
        "lowroll-eval"
    ),
    as_json: options.Json = False,
) -> None:
    """Measure accuracy, and how it differs between formats. The same command resumes a run."""
    check_choice("task", task, ["gsm8k"])
    if prompts:
        _refuse("GSM8K, not with --prompts", data=data, fixed_shots=fixed_shots)
        if not rewards:
            raise LowrollError("--prompts needs a --reward, such as rewards.py:score.")
    else:
        _refuse(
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
    from lowroll.remote import is_url
    from lowroll.rewards.scoring import Functions
    from lowroll.rollout import Sampling
    from lowroll.tasks import gsm8k
    from lowroll.tasks.encoding import Encoder
    from lowroll.tasks.problems import encoded, problems_of, read_data_set

    Sampling(max_tokens=max_tokens, stop=tuple(stop or ()))
    with ExitStack() as stack:
        exam: Exam
        if prompts and rewards:
            chat = options.chat_options(chat_template_kwargs, continue_final_message)
            data_set = read_data_set(prompts, column, answer_column, chat)
            reward = Functions(
                rewards,
                weights=reward_weights or (),
                options=options.json_object("--reward-kwargs", reward_kwargs),
                workers=reward_workers,
                timeout=reward_timeout,
                on_timeout=reward_on_timeout,
            )
            stack.enter_context(closing(reward))
            problems = problems_of([data_set], reward, answer_column)[0][:limit]
            if is_url(model):
                _refuse("a local model", filter_overlong_prompts=filter_overlong_prompts)
            else:
                encoder, flag = Encoder(model, max_tokens, raw), "--filter-overlong-prompts"
                (problems,) = encoded([problems], encoder, filter_overlong_prompts, flag)
            exam = evaluation.OwnTask(
                problems,
                reward,
                raw,
                max_tokens=max_tokens,
                stop=stop,
                skip_special_tokens=not keep_special_tokens,
            )
        else:
            asked = gsm8k.load("test", data)[:limit]
            texts = gsm8k.prompts(asked, gsm8k.load("train", data), fixed_shots)
            exam = evaluation.Gsm8k(asked, texts, max_tokens)

        changes = activations or keep or calibration or kv_format != "bf16"
        if is_url(model):
            if formats or changes or adapter or device != "cpu":
                raise LowrollError(
                    "A server's format is settled when it starts, so give none here."
                )
            contenders = [evaluation.served(model, api_key)]
        else:
            samples = calibration_prompts(model, calibration, None, activations, kv_format)
            local = partial(evaluation.local, activations=activations, kv_format=kv_format)
            contenders = [
                local(model, each, device, adapter, keep=keep, calibration=samples)
                for each in (dict.fromkeys(formats) if formats else (None,))
            ]
            if changes and all(contender.format == "bf16" for contender in contenders):
                raise LowrollError(
                    "Those options apply to quantized formats; give one with --format."
                )
        results = _results(contenders, exam, out)

    count = len(exam.questions)
    if as_json:
        header = {"format_version": FORMAT_VERSION, "model": contenders[0].model, "task": exam.name}
        header |= {"questions": count, "fixed_shots": fixed_shots, "max_tokens": max_tokens}
        terminal.say_json({**header, "results": results})
        return
    if prompts:
        eval_tables.show_rewards(prompts, count, results)
    else:
        eval_tables.show_gsm8k(count, gsm8k.FILTERS, results)
    terminal.tell(f"\nAnswers: {out}")


def _refuse(owner: str, **flags: object) -> None:
    if given := [f"--{name.replace('_', '-')}" for name, value in flags.items() if value]:
        raise LowrollError(f"Give {short_list(given)} only with {owner}.")


def _results(contenders: list["Contender"], exam: "Exam", out: Path) -> list[dict[str, Any]]:
    from lowroll.analysis import evaluation

    results, baseline = [], list["Scores"]()
    with terminal.progress_bars() as bars:
        for contender in contenders:
            bar = bars.add_task(terminal.inert(contender.format), total=len(exam.questions))
            scores, path = evaluation.evaluate(contender, exam, out, partial(bars.advance, bar))
            baseline = baseline or scores
            summary = evaluation.summarize(scores, baseline)
            if isinstance(exam, evaluation.OwnTask):
                sources = [problem.data_source for problem in exam.problems]
                by_source = evaluation.summarize_sources(scores, baseline, sources)
                summary = {"scores": summary, "data_sources": by_source}
            results.append({"format": contender.format, **summary, "answers": str(path)})
    return results
