"""The adapters call the peers rightly. `make test` installs the peers in the folder NLM_PEERS."""

import ast
import functools
import importlib.metadata
import json
import os
import sys
import types

import pytest
import torch

from nlm.bench.case import EAGER, Case
from nlm.bench.measure import measure, ran
from nlm.bench.ops import OPS
from nlm.reference import plain
from tests.kernels.versions import ROOT, python

PEERS = os.environ.get("NLM_PEERS", "")
LOSS = OPS["linear_cross_entropy"]


def installed(package):
    found = importlib.metadata.distributions(name=package, path=[PEERS, *sys.path])
    return next(iter(found), None) or pytest.skip(f"{package} is not installed")


def rows_of(peer, **options):
    case = Case("small", LOSS.name, 16, 32, 64, "float16", ignored=0.3, **options)
    everyone = LOSS.contenders(case, gpu=True)
    chosen = {name: each for name, each in everyone.items() if name.startswith((EAGER, peer))}
    rows = measure(case, chosen, torch.device("cpu"), None)
    return [row for row in rows if row.contender.startswith(peer)]


@pytest.mark.parametrize("peer, package", [("Liger", "liger-kernel"), ("FLA", "fla-core")])
def test_peers_that_the_interpreter_can_run(peer, package):
    installed(package)
    code = f"""
import json
from tests.bench.test_peers import rows_of
print(json.dumps([row.error or row.note for row in rows_of({peer!r}, bias=True)]))
"""
    paths = os.pathsep.join([str(ROOT), PEERS])
    errors = json.loads(python("installed", "-c", code, TRITON_INTERPRET="1", PYTHONPATH=paths))
    assert len(errors) >= 2 and all(error < 2e-3 for error in errors), errors


def binder(source, name):
    """A function with the parameters of `name` in `source`, which gives them by name."""
    body = ast.parse(source.read_text(encoding="utf-8")).body
    [function] = [node for node in body if getattr(node, "name", None) == name]
    function.body, function.decorator_list = ast.parse("return locals()").body, []
    function.args.defaults = [ast.Constant(None) for _ in function.args.defaults]
    scope = {}
    exec(f"from __future__ import annotations\n{ast.unparse(function)}", scope)
    return scope[name]


@pytest.mark.parametrize(
    "peer, package, module, file, function, head, softcap",
    [
        (
            "CCE", "cut-cross-entropy", "cut_cross_entropy", "linear_cross_entropy.py",
            "linear_cross_entropy", ("e", "c", "targets"), 4.0,
        ),
        (
            "quack", "quack-kernels", "quack.linear_cross_entropy", "linear_cross_entropy.py",
            "chunked_linear_cross_entropy", ("x", "weight", "target"), None,
        ),
    ],
)  # fmt: skip
def test_peers_that_only_a_gpu_can_run(
    monkeypatch, peer, package, module, file, function, head, softcap
):
    """The call is bound to the installed function's parameters, and PyTorch does the work."""
    bind = binder(installed(package).locate_file(f"{module.split('.')[0]}/{file}"), function)

    def stand_in(*arguments, **options):
        given = bind(*arguments, **options)
        loss = functools.partial(plain.linear_cross_entropy, softcap=given.get("softcap"))
        return loss(*(given[name] for name in head))

    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{function: stand_in}))
    rows = rows_of(peer, softcap=softcap)
    assert rows and all(ran(row) and row.error < 2e-3 for row in rows), rows
    assert {row.note for row in rows_of(peer, bias=True)} == {"unsupported: it takes no bias"}
