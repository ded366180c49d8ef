"""The command `lowroll generate`, which samples from a model."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from lowroll.cli import options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.cli.devices import choose_device
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.rollout import Rollout

FORMAT_VERSION = 1


def generate(
    context: Context,
    model: options.ModelName,
    texts: Annotated[list[str] | None, Argument(metavar="[PROMPT]...", help="Prompts.")] = None,
    format: options.StoredFormat = None,
    prompts: options.PromptFile = None,
    column: options.Column = None,
    raw: options.Raw = False,
    n: options.Samples = 1,
    max_tokens: options.MaxTokens = 64,
    temperature: options.Temperature = 1.0,
    top_p: Annotated[float, Option(help="Keep this share of the probability.")] = 1.0,
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")] = 0,
    seed: options.Seed = 0,
    stop: options.Stop = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end token.")] = False,
    keep_special_tokens: options.KeepSpecialTokens = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    continue_final_message: options.ContinueFinalMessage = False,
    adapter: options.Adapter = None,
    activations: options.Activations = None,
    kv_format: options.KvFormat = "bf16",
    calibration: options.Calibration = None,
    keep: options.Keep = None,
    quantize_router: options.QuantizeRouter = False,
    quantize_head: options.QuantizeHead = False,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    kv_cache_tokens: options.KvCacheTokens = None,
    experts: Annotated[bool, Option("--experts", help="Add routed experts to the JSON.")] = False,
    as_json: options.Json = False,
) -> None:
    """Sample from a model. With --json: token ids and logprobs too."""
    if bool(texts) == bool(prompts):
        raise LowrollError("Give prompts either after the model or with --prompts FILE.")
    if experts and not as_json:
        raise LowrollError("--experts adds to the JSON document, so it needs --json.")
    from lowroll.engine import Engine
    from lowroll.rollout import Sampling, check_num_samples
    from lowroll.tasks import Row, encode_prompts, read_rows

    device = choose_device(context, device)
    check_num_samples(n)
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        stop=tuple(stop or ()),
        ignore_eos=ignore_eos,
        skip_special_tokens=not keep_special_tokens,
    )
    chat = options.chat_options(chat_template_kwargs, continue_final_message)
    rows = read_rows(prompts, column, chat) if prompts else [Row(t, chat) for t in texts or ()]
    prompt_ids = encode_prompts(model, rows, max_tokens, raw)
    calibration_ids = calibration_prompts(model, calibration, column, activations, kv_format)
    with terminal.stage_bars() as progress:
        progress.begin("loading", sum(map(len, calibration_ids)) if calibration_ids else None)
        engine = Engine(
            model,
            format,
            adapter=adapter,
            activations=activations,
            calibration=calibration_ids,
            progress=progress.advance,
            kv_format=kv_format,
            keep=keep,
            quantize_router=quantize_router,
            quantize_head=quantize_head,
            device=device,
            backend=backend,
            kv_cache_tokens=kv_cache_tokens,
        )
        progress.begin("generating", len(prompt_ids) * n * max_tokens)
        rollouts = engine.generate(
            prompt_ids, n=n, progress=progress.advance, **sampling.document()
        )
    if engine.calibration:
        for line in engine.calibration.report():
            terminal.echo_err(line)

    if as_json:
        records = [_record(r, rows[i // n].prompt, experts) for i, r in enumerate(rollouts)]
        header = {"format_version": FORMAT_VERSION, "model": model, "format": engine.plan.format}
        header |= {"adapter": str(adapter)} if adapter else {}
        terminal.echo_json({**header, "sampling": sampling.document(), "rollouts": records})
        return
    for index, rollout in enumerate(rollouts):
        if len(rollouts) > 1:
            terminal.echo(f"--- prompt {index // n + 1}, sample {index % n + 1} ---")
        terminal.echo(rollout.text)


def _record(rollout: "Rollout", prompt: object, experts: bool) -> dict[str, Any]:
    """Describe a rollout as `--json` prints it, and as `lowroll audit --rollouts` reads it."""
    record = {
        "prompt": prompt,
        "text": rollout.text,
        "finish_reason": rollout.finish_reason,
        "prompt_ids": rollout.prompt_ids,
        "token_ids": rollout.token_ids,
        "logprobs": rollout.logprobs.tolist(),
    }
    if experts:
        record["experts"] = None if rollout.experts is None else rollout.experts.tolist()
    return record
