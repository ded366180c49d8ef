"""Starting real vLLM and SGLang servers on a CPU, on loopback."""

import os
from pathlib import Path

import lowroll
from lowroll.compat.launch import Deployment, launch_settings

import folders
from outside import PEER_PROGRAMS
from peers import SGLANG, VLLM, VLLM_VARIABLES
from serving import peer_server

_SGLANG_ON_A_CPU = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch "
    "--grammar-backend none --disable-overlap-schedule --max-total-tokens 4096"
)
SGLANG_VARIABLES = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCH_COMPILE_DISABLE": "1",
}


def start_vllm(model, format, *options, tp_size=1, plugin=True, name=None, variables=None):
    """Convert a model, and serve it by the command that `lowroll plan --target vllm` gives.

    Without the `plugin`, vLLM's own `nccl` backend is asked for, and its gloo twin stands in.
    """
    name = name or format
    served = folders.convert(model, model.with_name(name), format)
    deployment = Deployment("vllm", tp_size)
    words = launch_settings(str(served), lowroll.plan(model, format), deployment, str(served)).serve
    # This build's `vllm serve` does not start, and on a CPU it cannot return experts.
    arguments = ["-m", "vllm.entrypoints.openai.api_server", "--enforce-eager", "--model"]
    arguments += [w for w in words[words.index("serve") + 1 :] if "routed-experts" not in w]
    if format == "fp8_block":
        arguments += ["--quantization", "lowroll"]
    if not plugin:
        arguments += ["--weight-transfer-config", '{"backend": "nccl"}']
        arguments += ["--worker-extension-cls", "gloo_for_nccl.NoExtension"]
    variable, value = words[1].split("=")  # the one that the command sets
    # The server's plugin is to be the code under test, wherever lowroll is installed from.
    path = os.pathsep.join(map(str, (PEER_PROGRAMS, Path(lowroll.__file__).parents[1])))
    variables = VLLM_VARIABLES | {variable: value, "PYTHONPATH": path} | (variables or {})
    log = model.with_name(f"{name}.log")
    return peer_server(VLLM, [*arguments, *options], "startup complete", log, variables)


def start_sglang(arguments, log):
    """Serve a model by SGLang's launcher, with the options that a CPU needs."""
    program = [PEER_PROGRAMS / "sglang_server.py", *_SGLANG_ON_A_CPU.split()]
    return peer_server(SGLANG, [*program, *arguments], "fired up", log, SGLANG_VARIABLES)
