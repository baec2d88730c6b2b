"""Write api.md from the public docstrings. A test checks that it is current."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import nlm

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

`python docs/make_api.py` makes this page from the docstrings. Sizes have the same letters
everywhere: N tokens, D features, V vocabulary, T time, B batch, H hidden.
"""


def _call(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _example(match: re.Match) -> str:
    return textwrap.dedent(match[1])


def _section(name: str, value: Any) -> str:
    is_warning = inspect.isclass(value) and issubclass(value, Warning)
    calls = [name if is_warning else _call(name, value)]
    for method in ("forward", "source"):
        calls += [_call(method, getattr(value, method))] if hasattr(value, method) else []
    text = re.sub(r"^Example:\n(.*)", _example, inspect.getdoc(value) or "", flags=re.M | re.S)
    text = re.sub(r"^(Args|Returns|Shape|Raises):\n", "**\\1**\n\n", text, flags=re.M)
    text = re.sub(r"^>>> .*", "```python\n\\g<0>\n```", text, flags=re.M | re.S)
    return "\n".join([f"## `{name}`", "", "```text", *calls, "```", "", text, ""])


def page() -> str:
    public = {f"nlm.{name}": getattr(nlm, name) for name in nlm.__all__ if name != "functional"}
    functions = nlm.functional
    public |= {f"nlm.functional.{name}": getattr(functions, name) for name in functions.__all__}
    return "\n".join([INTRODUCTION, *(_section(name, value) for name, value in public.items())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
