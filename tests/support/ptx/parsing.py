"""Reading a kernel's PTX into instructions."""

import re
from typing import NamedTuple

from tests.support.ptx.errors import Unsupported

TYPE = re.compile(r"pred|[bsu](8|16|32|64)|(f32|b?f16)(x2)?")


class Instruction(NamedTuple):
    text: str
    guard: str | None
    op: str
    """The name and the modifiers, without the types."""
    types: tuple[str, ...]
    operands: tuple[str, ...]


def parse(ptx: str) -> tuple[list[Instruction], dict[str, int], dict[str, str]]:
    """Return the instructions, the labels' positions, and the type of each register family."""
    body = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index("\n{") + 2 :])
    code: list[Instruction] = []
    labels, families = {}, {}
    for statement in re.sub(r"(?m)^(\$\w+:)", r"\1;", body).split(";"):
        text = " ".join(statement.lstrip("{} \t\n").split())
        if text.endswith(":"):
            labels[text[:-1]] = len(code)
        elif match := re.fullmatch(r"\.reg \.(\w+) (%?[a-zA-Z]+)(<\d+>)?", text):
            families[match[2]] = match[1]
        elif match := re.fullmatch(r"(?:@(\S+) )?([a-z][\w.:]*)(.*)", text):
            parts = match[2].split(".")
            op = ".".join(p for p in parts if not TYPE.fullmatch(p))
            operands = re.findall(r"{.*?}|[^,]+", match[3].replace(" ", ""))
            types = tuple(p for p in parts if TYPE.fullmatch(p))
            code.append(Instruction(text, match[1], op, types, tuple(operands)))
        elif text and not text.startswith((".pragma", ".shared", ".local")):
            raise Unsupported(text)
    return code, labels, families
