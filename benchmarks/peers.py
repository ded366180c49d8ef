"""The other projects that tests and benchmarks run, each in a folder of its own. To install them:

python benchmarks/peers.py

torch and whatever else lowroll needs come from the environment; all the rest is listed here.
"""

from harness import install_peers

_PYDANTIC = (
    *("pydantic==2.14.4", "pydantic-core==2.50.5", "annotated-types==0.8.0"),
    "typing-inspection==0.4.5",
)
_REQUESTS = ("requests==2.34.2", "certifi", "charset-normalizer==3.5.3", "urllib3==2.8.1")
_COMMON = (*_PYDANTIC, *_REQUESTS, "loguru==0.8.0", "accelerate==1.15.0", "nvidia-ml-py")

READERS = (
    *("compressed-tensors==0.21.0", "nvidia-modelopt==0.49.0"),
    *("omegaconf==2.4.0", "pulp==3.3.2", "scipy==1.17.1", *_COMMON),
)
"""These work beside any transformers that lowroll does."""

LLM_COMPRESSOR = (
    *("llmcompressor==0.15.0", "compressed-tensors==0.20.1", "transformers==5.21.0"),
    *("datasets==5.2.0", "pandas==3.1.2", "dill==0.4.1", "multiprocess==0.70.19", "xxhash==4.1.0"),
    *("auto-round==0.15.1", "py-cpuinfo==9.0.0", *_COMMON),
)
"""It brings its own transformers, so it runs in a process of its own."""

FLASHINFER = ("flashinfer-python==0.7.8",)
"""Only its source is read."""

LM_EVAL = ("lm-eval[api]==0.4.13",)
"""It needs no torch, so it comes with its own requirements."""

TRITON = ("triton==3.9.0",)
"""Its interpreter and its compiler need no GPU."""

if __name__ == "__main__":
    for requirements in (READERS, LLM_COMPRESSOR, FLASHINFER, LM_EVAL, TRITON):
        print(install_peers(*requirements, whole=requirements is LM_EVAL))
