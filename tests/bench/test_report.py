"""Result files, and the tables and page that are made from them."""

import dataclasses
import json
import re
from html.parser import HTMLParser

import pytest

from nlm.bench.report import tables
from nlm.bench.report.page import page
from nlm.bench.results_file import load_results
from nlm.bench.scripts import manual
from nlm.bench.standing import Row
from tests.bench.samples import CASE, results_of

FORMAT_1 = """{"format": 1, "environment": {"device": "H100"}, "cases": [{"case": {"name": "a",
"op": "rnn_step", "rows": 1, "features": 2, "width": 3, "dtype": "bfloat16", "backward": true,
"bias": false, "softcap": null, "ignored": 0.0, "frozen": false, "graph": false,
"every_option": false, "top_k": null, "top_p": null}, "rows": [{"contender": "nlm", "seconds": 0.5,
"spread": 0.1, "peak_bytes": 7, "error": 0.01, "note": ""}]}]}"""
FORMAT_2 = """{"format": 2, "environment": {"device": "H100"}, "ceilings": {"bandwidth": 1e12,
"flops": {"tf32": 720.0}, "tf32": ["rnn"]}, "cases": [{"case": {"name": "a", "op": "rnn", "rows": 1,
"features": 2, "width": 3, "dtype": "float32", "backward": true, "bias": false, "softcap": null,
"ignored": 0.0, "frozen": false, "graph": false, "every_option": false, "top_k": null,
"top_p": null, "steps": 2, "layers": 1, "resets": true, "layer_norm": false, "packed": false,
"memory_budget": null}, "rows": [{"contender": "nlm", "seconds": 0.5, "spread": 0.1,
"peak_bytes": 7, "error": 0.01, "note": "", "speed": null, "share_of_floor": 0.5,
"tokens_per_second": 4.0}]}]}"""


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items() if key != "format")
    return all(map(holds, whole, part)) if isinstance(part, list) else whole == part


@pytest.mark.parametrize("text", [FORMAT_1, FORMAT_2, "\ufeff" + FORMAT_1.replace("\n", "\r\n")])
def test_every_format_opens_whole(tmp_path, text):
    path = tmp_path / "results.json"
    path.write_bytes(text.encode())
    results = load_results(path)
    assert holds(results.as_json(), json.loads(text.lstrip("\ufeff")))
    assert "500.00 ms" in tables.as_markdown(results) and "500.00 ms" in page(results)


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ('"format": 2', '"format": 4', "has format 4"),
        ('"cases"', '"cakes"', "has no 'cases'"),
        ("0.5, ", '"soon", ', "seconds is 'soon'"),
        ("0.5, ", "-1, ", "seconds is -1"),
        ("0.5, ", "NaN, ", "seconds is nan"),
        ('"op": "rnn"', '"op": "new"', "does not know 'new'"),
        ("720.0", "0", "a ceiling is 0"),
        ("}]}]}", "", "Expecting"),
    ],
)
def test_a_damaged_file_gets_its_cause(tmp_path, old, new, cause):
    (tmp_path / "r.json").write_text(FORMAT_2.replace(old, new))
    with pytest.raises(ValueError, match=f"r.json is not a result file: .*{cause}"):
        load_results(tmp_path / "r.json")


def test_a_loss_is_as_plain_as_a_win():
    results = results_of(nlm=2.0, PyTorch=4.0, Liger=1.0, floor=0.5)
    assert tables.standings(results)[1][3:8] == ["Liger", "0.50×", "0.49 to 0.51", "slower", "25%"]
    assert "faster in 0, level in 0, slower in 1" in tables.as_markdown(results)
    assert "0.50× slower</text>" in page(results) and "<td class=slower>" in page(results)


def test_without_bare_products_the_floor_is_the_roofline():
    counted = 3 * 2 * 300 * 0.7 * 8 * 50
    assert results_of(nlm=1.0).floor(CASE) == pytest.approx(counted / 1e6)


def test_names_stay_text():
    name = '_<script>"$a^$"</script>|\x1b'
    results = results_of(nlm=1.0)
    rows = [*results.cases.pop(CASE), Row(name, 2.0, 0.1, 5), Row("b", note=name + "\n[x](y)")]
    results.cases[dataclasses.replace(CASE, name=name)] = rows
    results.environment |= {"device": name, "commit": name, "versions": {name: name}}
    results.ceilings.flops[name] = 1e7

    tags, attributes, texts, parser = set(), [], [], HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.extend(pairs))
    parser.handle_data = texts.append
    parser.feed(page(results))
    assert {"svg", "table"} <= tags and not tags & {"script", "link", "img", "image", "a"}
    assert all(value[0] == "#" for key, value in attributes if key.endswith(("href", "src")))
    assert sum(name[1:-1] in text for text in texts) >= 12

    text = tables.as_markdown(results)
    assert not re.search(r"\x1b|(?<!\\)[<\[]", text) and r"\</script\>\|" in text


def test_the_manuals_figures_are_the_committed_results():
    for path, text in manual.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m nlm.bench.scripts.manual"


def test_a_measured_gpu_leaves_the_list_of_the_unmeasured():
    assert "Never measured: A100, RTX 3090, B200," in manual.headline([results_of(nlm=1.0)])
