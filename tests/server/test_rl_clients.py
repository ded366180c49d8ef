"""Other projects' clients, unchanged, against the command `lowroll serve`."""

import json

import httpx2
import openai
import pytest

from lowroll import Engine

import chats
import tool_caller
from outside import PEER_PROGRAMS, run_beside
from peers import RENDERERS
from serving import serve_command
from tool_caller import TOOLS

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    for part in tool_caller.build():
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def url(folder):
    with serve_command(folder) as (_, url):
        yield url


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_clients_tool_loop(url, folder, stream):
    def ask():
        request = {"model": folder, "messages": messages, "tools": TOOLS, "temperature": 0}
        if not stream:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    http = httpx2.Client(trust_env=False)
    messages = list(chats.ASKED)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http) as client:
        while (choice := ask()).finish_reason == "tool_calls" and len(messages) < 9:
            messages.append(choice.message)
            for call in choice.message.tool_calls:
                result = getattr(chats, call.function.name)(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    _, called, result = messages
    assert (called.reasoning, result["content"]) == ("I add.", "4")
    assert (choice.message.content, choice.finish_reason) == ("It is four.", "stop")


def test_verifiers_token_client_gets_the_engines_bits(url, folder):
    program = PEER_PROGRAMS / "renderers_client.py"
    first, second = turns = json.loads(
        run_beside(RENDERERS, program, url, folder, json.dumps(TOOLS))
    )
    history = first["prompt_ids"] + first["completion_ids"]
    assert second["prompt_ids"][: len(history)] == history
    engine = Engine(folder)
    for turn in turns:
        (expected,) = engine.generate([turn["prompt_ids"]], temperature=16.0, seed=1)
        assert turn["completion_ids"] == expected.token_ids
        assert turn["completion_logprobs"] == expected.logprobs.tolist()
        assert expected.logprobs.any()
        assert (turn["reasoning_content"], turn["calls"]) == ("I add.", [["add", {"a": 2}]])
        assert turn["finish_reason"] == "tool_calls"
