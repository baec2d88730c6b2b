"""Files of analogies, rated pairs and synonym questions, as spreadsheets and people save them."""

import csv
import math
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from nlm.text.reading import TextError, lines_of, read_pieces

DELIMITERS = "\t;,|"  # and white space, where none of these serves
COLUMN_NAME = re.compile(
    r"[a-z]|id|index|(word|wort|term|col|column|choice|option|distractor)s?[a-z]?|first|second|"
    r"third|fourth|left|right|question|answer|correct|target|expected|synonym|category|notes?|"
    r"comments?|value|label|gold\w*|human\w*|sim(ilarity|lex)?|relatedness|\w*(score|rating|mean)"
)
HEADER_WITHIN = 5  # rows


class Pair(NamedTuple):
    first: str
    second: str
    rating: float


class Question(NamedTuple):
    word: str
    answer: str
    others: list[str]


class Row(NamedTuple):
    place: str
    line: str
    cells: list[str]

    def error(self, needs: str) -> TextError:
        hint = "a line that is no data should start with #"
        return TextError(f"{self.place}: {needs}, and this is {self.line[:200]!r}; {hint}")


def _split(line: str, delimiter: str) -> list[str]:
    try:
        [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
    except csv.Error:  # a quotation mark that is a word
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _number(cell: str) -> float | None:
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _is_numeric(rows: list[Row], column: int) -> bool:
    cells = [row.cells[column] for row in rows if column < len(row.cells)]
    return 2 * sum(_number(cell) is not None for cell in cells) > len(rows)


def _is_header(cells: list[str], rated: bool) -> bool:
    """It has to name its columns, so that a row with a mistake in it is not taken for one."""
    cells = [cell for cell in cells if cell]
    named = [bool(COLUMN_NAME.fullmatch(re.sub(r"[\W\d_]", "", cell.lower()))) for cell in cells]
    if len(cells) < 3 or any(_number(cell) is not None for cell in cells[:3]):
        return False
    if rated:
        return all(named[:2]) or (named[2] and len(cells[2]) > 2)
    return all(named[:4])


def _rows(path: Path, width: int, rated: bool = False) -> list[Row]:
    """The rows of data, without a title, a header, comments, or a first column that counts them."""
    numbered = enumerate(map(str.strip, lines_of(read_pieces(path, verbatim=True))), start=1)
    lines = {n: line for n, line in numbered if line.strip(f'{DELIMITERS}" ')}
    lines = {n: line for n, line in lines.items() if line.removeprefix('"')[0] not in "#:"}
    if not lines:
        raise TextError(f"{path} is empty, but for any comments")
    delimiters = [
        mark
        for mark in DELIMITERS
        if 3 * sum(len(_split(line, mark)) >= width for line in lines.values()) >= len(lines)
    ]

    def cells_of(line: str) -> list[str]:
        split = (cells for mark in delimiters if len(cells := _split(line, mark)) >= width)
        return next(split, None) or _split(" ".join(line.split()), " ")

    def is_title(row: Row) -> bool:
        alone = not any(_split(row.line, delimiters[0])[1:]) if delimiters else len(row.cells) == 1
        return alone and len([cell for cell in row.cells if cell]) != width

    rows = [Row(f"{path}, line {n}", line, cells_of(line)) for n, line in lines.items()]
    header = next(
        (n for n, row in enumerate(rows[:HEADER_WITHIN]) if _is_header(row.cells, rated)), None
    )
    if header is not None and all(map(is_title, rows[:header])):
        rows = rows[header + 1 :]
    elif is_title(rows[0]):
        rows = rows[1:]
    if not rows:
        raise TextError(f"{path} has a title or a header, and no line of data")
    if _is_numeric(rows, 0) and all(len(row.cells) > width for row in rows):
        rows = [row._replace(cells=row.cells[1:]) for row in rows]
    return rows


def read_analogies(path: Path) -> list[list[str]]:
    rows = _rows(path, 4)
    usual = statistics.mode(len(row.cells) for row in rows)
    for row in rows:
        if not (4 <= len(row.cells) <= max(usual, 4) and all(row.cells[:4])):
            raise row.error("an analogy is four words")
    return [row.cells[:4] for row in rows]


def read_pairs(path: Path) -> list[Pair]:
    """The rating is in the first column of numbers after the words."""
    rows, pairs = _rows(path, 3, rated=True), []
    column = next((n for n in range(2, len(rows[0].cells)) if _is_numeric(rows, n)), 2)
    for row in rows:
        rating = _number(row.cells[column]) if column < len(row.cells) else None
        if rating is None or not all(row.cells[:2]):
            raise row.error("it needs two words and a rating")
        pairs.append(Pair(row.cells[0], row.cells[1], rating))
    return pairs


def read_synonyms(path: Path) -> list[Question]:
    """The answer is the first choice, unless the last cell repeats one."""
    questions = []
    for row in _rows(path, 3):
        word, *choices = (cell for cell in row.cells if cell)
        if len(set(choices)) < 2:
            raise row.error("it needs a word and at least two choices")
        answer = choices[-1] if choices[-1] in choices[:-1] else choices[0]
        questions.append(Question(word, answer, [each for each in choices if each != answer]))
    return questions
