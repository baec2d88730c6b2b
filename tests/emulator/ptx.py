"""A kernel's PTX text, parsed into instructions."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

LABEL = re.compile(r"([$\w]+):(?!:)")
STATEMENT = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>\S+)\s*(?P<operands>.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")


class Instruction(NamedTuple):
    guard: str | None  # a predicate register, perhaps after "!"
    opcode: str  # with its modifiers: "ld.global.v4.b32"
    operands: tuple[str | tuple[str, ...], ...]  # a vector, {a, b}, is a tuple
    source: str  # "file.py:line", if the kernel was compiled with line information

    def __str__(self) -> str:
        return f"{self.opcode} at {self.source}" if self.source else self.opcode


@dataclass
class Entry:
    """A kernel's entry function."""

    name: str
    parameters: list[str]
    strings: dict[str, str]  # the module's global byte arrays
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, list[int]] = field(default_factory=dict)
    register_types: dict[str, str] = field(default_factory=dict)

    def type_of(self, register: str) -> str:
        """`.reg .b32 %r<9>` declares %r0 to %r8."""
        return (
            self.register_types.get(register) or self.register_types[register.rstrip("0123456789")]
        )

    def target(self, label: str, branch: int) -> int:
        """Each copy of a piece of inline assembly has the same labels, so the nearest is meant."""
        return min(self.labels[label], key=lambda place: abs(place - branch))


def parse(text: str) -> Entry:
    files = {n: PurePath(path).name for n, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', text)}
    arrays = re.findall(r"\.global .*\.b8 (\S+)\[\d+\] = \{(.*)\}", text)
    header, body = text[text.index(".entry") :].split("\n{", 1)
    entry = Entry(
        name=re.findall(r"\.entry (\w+)", header)[0],
        parameters=re.findall(r"\w+_param_\d+", header),
        strings={name: bytes(map(int, codes.split(","))).decode() for name, codes in arrays},
    )
    body = re.sub(r"//.*", "", re.split(r"\.file|\.section", body)[0])
    source = ""
    for statement in re.sub(r"\.loc\s.*", r"\g<0>;", body).split(";"):
        statement = statement.lstrip("{} \t\n")
        while label := LABEL.match(statement):
            entry.labels.setdefault(label[1], []).append(len(entry.instructions))
            statement = statement[label.end() :].lstrip("{} \t\n")
        if statement.startswith(".loc"):
            _, file, line, *_ = statement.split()
            source = f"{files[file]}:{line}"
        elif statement.startswith(".reg"):
            _, type, names = statement.split(None, 2)
            for name in names.split(","):
                entry.register_types[name.strip().partition("<")[0]] = type.lstrip(".")
        elif statement and not statement.startswith((".param", ".pragma")):
            entry.instructions.append(_instruction(statement, source))
    return entry


def _instruction(statement: str, source: str) -> Instruction:
    parts = STATEMENT.match(statement)
    operands = tuple(
        tuple(re.findall(r"[^{},\s]+", text)) if text.startswith("{") else text.strip()
        for text in OPERAND.findall(parts["operands"])
    )
    return Instruction(parts["guard"], parts["opcode"], operands, source)
