"""The cell that the contributors' page adds."""

import importlib.util
import re
from contextlib import contextmanager
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/contributing.md"


@contextmanager
def cell_of_the_manual(folder):
    """Run the page's own text, and yield its layer. Triton needs the source in a file."""
    [code] = re.findall(r"## Adding a cell.*?```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)
    (folder / "example.py").write_text(code, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("example", folder / "example.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    yield example.layer
    for table in (example.CELLS, example.FORMULAS, example.FUNCTIONS):
        del table["update"]
