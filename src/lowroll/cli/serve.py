"""The `lowroll serve` command."""

import signal
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from lowroll.cli import options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.cli.devices import choose_device
from lowroll.errors import LowrollError


def serve(
    context: Context,
    model: options.ModelName,
    format: options.StoredFormat = None,
    adapter: options.Adapter = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: options.ApiKey = None,
    served_model_name: Annotated[str | None, Option(help="By default, MODEL.")] = None,
    enable_weight_updates: Annotated[
        bool, Option("--enable-weight-updates", help="Take lowroll.connect(url).sync, and /pause.")
    ] = False,
    enable_reasoning: Annotated[
        bool, Option("--enable-reasoning", help="Split every chat's reasoning from its content.")
    ] = False,
    enable_return_routed_experts: Annotated[
        bool, Option("--enable-return-routed-experts", help="Return routed experts unasked.")
    ] = False,
    raw_routed_experts: Annotated[
        bool, Option("--raw-routed-experts", help="The same, as verifiers and prime-rl read them.")
    ] = False,
    watch_folder: Annotated[
        Path | None, Option(metavar="DIR", help="Take lowroll.connect(DIR).sync.")
    ] = None,
    activations: options.Activations = None,
    kv_format: Annotated[
        str, Option("--kv-cache-dtype", "--kv-format", help="bf16 (also auto), fp8 or fp32.")
    ] = "bf16",
    calibration: options.Calibration = None,
    keep: options.Keep = None,
    quantize_head: options.QuantizeHead = False,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    kv_cache_tokens: options.KvCacheTokens = None,
    max_model_len: Annotated[
        int | None, Option(min=2, help="The most tokens in a sequence.")
    ] = None,
    max_num_seqs: Annotated[int, Option(min=1, help="The most sequences in a step.")] = 128,
    max_num_batched_tokens: Annotated[int, Option(min=1, help="The most tokens in a step.")] = 512,
    max_logprobs: Annotated[int, Option(min=0, help="The most alternatives for a token.")] = 20,
    max_queued_seqs: Annotated[int, Option(min=1, help="Beyond this many, answer 429.")] = 4096,
    max_body_bytes: Annotated[int, Option(min=1, help="Beyond this size, answer 413.")] = 2**24,
) -> None:
    """Serve a model over OpenAI's completion and chat routes, and vLLM's for tokens."""
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise LowrollError("Serving needs lowroll's `serve` extra: pip install 'lowroll[serve]'.")
    if api_key is not None and not api_key.strip():
        raise LowrollError("--api-key is empty. Give a key, or leave the option out.")
    from lowroll import server
    from lowroll.engine import Engine
    from lowroll.engine.loading import fingerprint

    device = choose_device(context, device)
    config = server.ServerConfig(
        name=served_model_name or model,
        api_key=api_key,
        weight_updates=enable_weight_updates,
        reasoning=enable_reasoning,
        routed_experts=enable_return_routed_experts or raw_routed_experts,
        raw_experts=raw_routed_experts,
        max_model_len=max_model_len,
        max_logprobs=max_logprobs,
        max_queued_seqs=max_queued_seqs,
        max_body_bytes=max_body_bytes,
    )
    with ExitStack() as stack:
        sock = stack.enter_context(server.create_server_socket(host, port, config))
        kv_format = "bf16" if kv_format == "auto" else kv_format
        samples = calibration_prompts(model, calibration, None, activations, kv_format)
        # These decide the engine's results. Their order is part of the fingerprint.
        numerics: dict[str, Any] = {
            "activations": activations,
            "kv_format": kv_format,
            "keep": keep,
            "calibration": samples,
            "backend": backend,
            "device": device,
            "adapter": adapter,
        }
        if quantize_head:  # Without it, the fingerprint is that of earlier releases.
            numerics["quantize_head"] = True
        terminal.echo_err(f"Loading {model}.")
        engine = Engine(
            model,
            format,
            kv_cache_tokens=kv_cache_tokens,
            max_batch_tokens=max_num_batched_tokens,
            max_sequences=max_num_seqs,
            **numerics,
        )
        engine.generate([[0]], max_tokens=1)  # No request then waits for a kernel to compile.
        if watch_folder:
            stack.enter_context(engine.watch(watch_folder))
        config = replace(config, fingerprint=fingerprint(model, format, **numerics))
        http_server = server.Server(engine, config, sock)
        signal.signal(signal.SIGTERM, lambda *_: http_server.drain())
        terminal.echo_err(f"Serving {config.name} in {engine.plan.format} at {http_server.url}")
        http_server.run()
