"""Counts the kernel launches of HLO that was compiled for a GPU, and estimates their memory traffic."""

import math
import re
from typing import NamedTuple

LAUNCHING_OPCODES = {"fusion", "custom-call", "copy", "sort", "cholesky", "triangular-solve"}
PARTIAL_READS = {"gather", "dynamic-slice", "slice"}
UPDATE_OPERANDS = {
    "scatter": 2,
    "dynamic-update-slice": 1,
}  # The index of the operand that is written in place.


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str


class Cost(NamedTuple):
    launch_count: int
    byte_count: int


class Module:
    """A parsed HLO module. A conditional costs as much as its most expensive branch."""

    def __init__(self, text: str) -> None:
        self._text, self._computations = text, dict[str, dict[str, Instruction]]()
        pattern = r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)"
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S):
            self._computations[name] = {
                result: Instruction(shape, opcode.removesuffix("-start"), _find_names(operands), attributes)
                for result, shape, opcode, operands, attributes in re.findall(pattern, body, re.M)
            }

    def compute_total_cost(self) -> Cost:
        return self._compute_cost(re.search(r"^ENTRY %(\S+)", self._text, re.M)[1])

    def compute_step_cost(self) -> Cost:
        """Returns the cost of one iteration of the loop with the most launches."""
        return max(
            map(self._compute_cost, re.findall(r"body=%([\w.-]+)", self._text)),
            default=self.compute_total_cost(),
        )

    def _compute_cost(self, computation: str) -> Cost:
        instructions, costs = self._computations[computation], [Cost(0, 0)]
        for instruction in instructions.values():
            callees = [name for name in _find_names(instruction.attributes) if name in self._computations]
            if instruction.opcode in ("while", "call", "conditional"):
                trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
                costs += [max(map(self._compute_cost, callees))] * (int(trip_count[1]) if trip_count else 1)
            elif instruction.opcode == "fusion":
                costs.append(Cost(1, _count_fusion_bytes(self._computations[callees[0]])))
            elif instruction.opcode in LAUNCHING_OPCODES and "AllocateBuffer" not in instruction.attributes:
                shapes = " ".join(
                    [instruction.shape, *(instructions[name].shape for name in instruction.operands)]
                )
                if (
                    "/convolution_" in instruction.attributes
                ):  # Accesses one layer of its stacked arrays, once.
                    shapes = re.sub(r"\[\d+,(\d+,\d+)", r"[\1", shapes.removeprefix(instruction.shape))
                shapes = re.sub(r"s8\[\d+\]", "", shapes)  # Excludes cuBLAS's workspace.
                costs.append(Cost(1, _count_bytes(shapes)))
        return Cost(*map(sum, zip(*costs, strict=True)))


def _count_fusion_bytes(instructions: dict[str, Instruction]) -> int:
    def count_read_bytes(name: str) -> int:
        total, size = 0, _count_bytes(instructions[name].shape)
        for user_name, user in instructions.items():
            if name not in user.operands:
                continue
            if user.opcode == "bitcast":
                total += count_read_bytes(user_name)
            elif user.operands[0] != name or user.opcode not in PARTIAL_READS | UPDATE_OPERANDS.keys():
                return size
            else:
                total += count_written_bytes(user)
        return min(total, size)

    def count_written_bytes(instruction: Instruction) -> int:
        written = (
            instructions[instruction.operands[UPDATE_OPERANDS[instruction.opcode]]]
            if instruction.opcode in UPDATE_OPERANDS
            else instruction
        )
        return _count_bytes(written.shape)

    parameters = [name for name, instruction in instructions.items() if instruction.opcode == "parameter"]
    return sum(map(count_read_bytes, parameters)) + count_written_bytes([*instructions.values()][-1])


def _count_bytes(shapes: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)


def _find_names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)
