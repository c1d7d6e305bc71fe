"""Reading what to generate: from the flags, and from a file of plain lines or JSON lines."""

import ast
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple


class Prompt(NamedTuple):
    number: int  # among the prompts, from 1
    source: str  # for a message
    line: str
    may_be_json: bool = False

    def settings(self) -> dict[str, Any]:
        """Those of this prompt alone, by the names of the flags or of the pipeline's arguments."""
        if not self.may_be_json:
            return {"prompt": self.line}
        if "\ufffd" in self.line or "\0" in self.line:
            raise ValueError("It isn't UTF-8. Save the file in that encoding.")
        if not self.line.startswith("{"):
            return {"prompt": self.line}
        try:
            given = json.loads(self.line)
        except ValueError as error:
            raise ValueError(
                f"It begins with {{ but isn't JSON: {error}. Write one whole object in each line, "
                'as {"prompt": "a cat", "seed": 1}.'
            ) from error
        return {name.replace("-", "_"): x for name, x in given.items()}


def prompts_in(typed: list[str], file: str | None) -> Iterator[Prompt]:
    """A line is read only when it is wanted, as another program may still be writing them."""
    for number, text in enumerate(typed, 1):
        yield Prompt(number, f"Prompt {number}", text)
    if file is None:
        return
    source, name = (sys.stdin.fileno(), "stdin") if file == "-" else (file, file)
    try:
        with open(source, encoding="utf-8-sig", errors="replace") as lines:
            filled = ((n, line.strip()) for n, line in enumerate(lines, 1) if line.strip())
            for number, (place, line) in enumerate(filled, len(typed) + 1):
                yield Prompt(number, f"Line {place} of {name}", line, may_be_json=True)
    except OSError as error:
        raise ValueError(
            f"--prompts {file} can't be read: {error.strerror}. Name a file, or - for stdin."
        ) from error


class Typed(str):
    """A value of `--set`. Whether it is text depends on what its argument takes."""

    def parsed(self) -> Any:
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(self)
            except (ValueError, SyntaxError):
                pass
        return str(self)


def read_pairs(pairs: list[str]) -> dict[str, Typed]:
    settings = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise ValueError(f"--set is {pair!r}. Write KEY=VALUE, as in --set strength=0.6.")
        settings[name.replace("-", "_")] = Typed(value)
    return settings
