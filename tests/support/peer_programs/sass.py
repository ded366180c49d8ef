"""Compiling Triton's launches with no GPU, and reading costs and faults from the machine code."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from lowroll.kernels.triton import runtime


class NoDevice:
    """A driver with all that Triton asks of one until it launches something."""

    def __init__(self, architecture):
        self._target = GPUTarget("cuda", architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self._target


def compile_launches(architecture, report):
    """From now on, compile each launch for an architecture, and pass it on with its grid."""

    def launch(kernel, grid, *arguments, **options):
        report(kernel.warmup(*arguments, grid=grid, **options, enable_fp_fusion=False), grid)

    driver.set_active(NoDevice(architecture))
    runtime.launch = launch
    runtime.capability = lambda device: architecture


@dataclass(frozen=True)
class MachineCode:
    """A kernel's registers and bytes of stack for each thread, and its instructions by address."""

    registers: int
    stack: int
    instructions: dict[int, str]

    @classmethod
    def of(cls, kernel, has_instructions=True):
        """Read a kernel's binary. Listing its instructions is the slow part."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            tools = triton.knobs.nvidia
            usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name])
            command = tools.cuobjdump.path, "-sass", file.name
            listing = subprocess.check_output(command) if has_instructions else b""
        registers, stack = re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups()
        lines = re.findall(r"/\*(\w+)\*/\s+(?:@\S+ )?([^;\n]+);", listing.decode())
        return cls(int(registers), int(stack), {int(at, 16): text.strip() for at, text in lines})

    def matmul_loops(self):
        """List the bodies of the innermost loops that use tensor cores."""
        spans = []
        for end, text in self.instructions.items():
            jump = re.match(r"BRA.* 0x(\w+)$", text)
            if jump and (start := int(jump[1], 16)) < end:
                body = [each for at, each in self.instructions.items() if start <= at <= end]
                is_innermost = not any(start <= at for at, _ in spans)
                if is_innermost and any(re.match(r"\w*MMA", each) for each in body):
                    spans.append((start, body))
        return [body for _, body in spans]


def overwrites_a_running_wgmma(loop):
    """Say whether a loop writes to a register that an unfinished wgmma reads its operand from.

    PTX leaves the result undefined. Wgmmas finish in groups, and a wait lets the last few run on.
    """
    groups = [set()]
    for text in loop * 2:
        name, _, operands = text.partition(" ")
        first, second, *_ = *operands.split(", "), ""
        if name[1:5] == "GMMA":
            groups[-1] |= _registers(second, 4)
            groups += [set()] * ("gsb0" in operands)
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(second, 16) :]
        elif not name.startswith("ST"):
            is_pair = re.search(r"\.64|WIDE|88\.2$|CS2R", name)
            count = 4 if name.endswith((".128", "88.4")) else 2 if is_pair else 1
            follows_a_predicate = re.fullmatch(r"P\w", first) and "SET" not in name
            written = _registers(second if follows_a_predicate else first, count)
            if any(written & group for group in groups):
                return True
    return False


def _registers(operand, count):
    found = re.match(r"R(\d+)", operand)
    return set(range(int(found[1]), int(found[1]) + count)) if found else set()
