"""The time of `lowroll plan` on four full-size configurations, in a new process with its imports.

python benchmarks/plan.py
"""

import sys
import tempfile
import time

import lowroll

from harness import TOY, measure_apart, report, show


def main() -> None:
    if sys.argv[1:]:
        plan = lowroll.plan(sys.argv[1], "fp8_block")
        report(tensors=len(plan.quantized) + len(plan.kept), before=plan.bytes_before)
        return
    import full_size

    rows = [["model", "tensors", "BF16 GiB", "seconds", "peak GiB"]]
    for name in full_size.NAMES[-1:] if TOY else full_size.NAMES:
        with tempfile.TemporaryDirectory() as folder:
            full_size.config(name).save_pretrained(folder)
            start = time.perf_counter()
            result = measure_apart(folder)
            seconds = time.perf_counter() - start
        sizes = f"{result['tensors']:,}", f"{result['before'] / 2**30:,.0f}"
        rows.append([name, *sizes, f"{seconds:.1f}", f"{result['peak']:.2f}"])
    show(*rows)


if __name__ == "__main__":
    main()
