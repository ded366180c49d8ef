"""Write vLLM's logprobs for some tokens: from each checkpoint, and then after its update.

python vllm_families.py TOKENS FOLDER... takes the update from each folder's `buckets`, and loads
it into the running model as lowroll's plugin does.
"""

import json
import sys
from functools import partial
from pathlib import Path

import forking

forking.import_vllm()
ids = json.loads(sys.argv[1])


def update(folder, model_config, model):
    from lowroll.integrations.vllm.reload import ModelReload

    reload = ModelReload(model, model_config, next(model.parameters()).device)
    reload.start()
    for bucket in forking.buckets_of(folder):
        model.load_weights(bucket)
    reload.finish()


def before_and_after(folder):
    from vllm import LLM, SamplingParams

    def logprobs():
        (output,) = engine.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=0))
        scored = zip(ids[1:], output.prompt_logprobs[1:], strict=True)
        return [row[token].logprob for token, row in scored]

    config = json.loads(Path(folder, "config.json").read_text())
    engine = LLM(
        folder,
        quantization="lowroll",
        model_impl="transformers" if config["model_type"] == "dots1" else "auto",
        enforce_eager=True,
        language_model_only=True,
        enable_prefix_caching=False,
        max_model_len=256,
        # The CPU's kernel is wrong for GLM's and LFM2's tensors, even in BF16.
        compilation_config={"custom_ops": ["all", "-rotary_embedding"]},
    )
    before = logprobs()
    engine.apply_model(partial(update, folder, engine.model_config))
    return {"before": before, "after": logprobs()}


forking.for_each(sys.argv[2:], before_and_after)
