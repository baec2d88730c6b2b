"""A private name that PyTorch drops costs speed or fusion, with one warning, and never a call."""

import json

import pytest

from nlm import torch_private
from tests.kernels.versions import python


def test_this_release_has_every_name():
    assert not torch_private._fsdp_mark_is_lost() and not torch_private.lost


def test_each_name_is_taken_away_in_turn():
    pytest.importorskip("triton")
    pytest.importorskip("transformers")
    settings = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = python("installed", "-m", "tests.package.without_names", **settings)
    trials = json.loads(output.splitlines()[-1])  # an older gloo prints there too
    assert {"_C", "_version", "_forward_hooks", "is_infra_mode", "all at once"} < set(trials)
    for name, outcome in trials.items():
        assert "error" not in outcome, f"without {name}:\n{outcome['error']}"
        [warning] = outcome["warnings"]
        assert name == "all at once" or f"{name}_gone" in warning
