"""Real vLLM and SGLang servers tokenize prompts, and decode samples, as lowroll's engine does."""

import pytest
from transformers.utils import get_json_schema

import lowroll

import scripted
import tiny
from chats import ASKED, BEGUN, TEMPLATE, add
from peer_servers import start_sglang, start_vllm

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:.*no routed experts")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = scripted.llama_tokenizer()
    tokenizer.chat_template = TEMPLATE
    script = tokenizer.convert_tokens_to_ids(["▁a", "▁b", "<x>", "<s>", "c", "</s>"])
    shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    hf_model = scripted.model(script, "qwen3_moe", **tiny.BLOCKS, **shape, mlp_only_layers=[])
    folder = tmp_path_factory.mktemp("peer") / "model"
    hf_model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def start(kind, model):
    if kind == "vllm":
        return start_vllm(model, "bf16")
    return start_sglang(["--model-path", model], model.with_name("log"))


@pytest.mark.filterwarnings("ignore:.*continue_final_message")
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_prompts_and_texts_match_the_engine(model, kind):
    def results(engine):
        rollouts = [
            *engine.generate("a", temperature=0),
            *engine.generate(["a", "<s>a"], temperature=0, skip_special_tokens=False),
        ]
        chats = [
            rollout
            for options in (
                {"tools": [tool], "chat_template_kwargs": {"mood": "calm"}},
                {"continue_final_message": True},
            )
            for rollout in engine.generate([ASKED, BEGUN], max_tokens=1, **options)
        ]
        decoded_prompts = [
            local.tokenizer.decode(rollout.prompt_ids) for rollout in rollouts + chats
        ]
        return [rollout.text for rollout in rollouts], decoded_prompts

    local = lowroll.Engine(model)
    tool = get_json_schema(add)
    if kind == "sglang":
        del tool["function"]["return"]
    with start(kind, model) as ready, lowroll.connect(ready()) as remote:
        served = results(remote)
    texts, prompts = results(local)
    if kind == "sglang":  # it tokenizes a continued message apart, which here adds a space
        prompts[-1] = prompts[-1].replace("It is", " It is")
    assert served == (texts, prompts)
    assert texts == [" bc", " b<x><s>c", " b<x><s>c"]
