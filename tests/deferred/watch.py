"""Telling whether logits were built."""

import contextlib
from unittest import mock

import pytest

import nlm
from nlm.deferred.call import HeadCall
from nlm.deferred.gradients import DeferredHead


@contextlib.contextmanager
def no_logits():
    """Fails if a head gives real logits, or if deferred ones or their gradient are built."""
    with (
        mock.patch.object(HeadCall, "build", side_effect=AssertionError("it built the logits")),
        mock.patch.object(DeferredHead, "apply", wraps=DeferredHead.apply) as deferred,
    ):
        yield
    assert deferred.called, "a plain head built the logits"


@contextlib.contextmanager
def warns_once(cause):
    with pytest.warns(nlm.LogitsBuiltWarning, match=f"nlm did not fuse .*{cause}") as caught:
        yield caught
    assert sum(each.category is nlm.LogitsBuiltWarning for each in caught) == 1


@contextlib.contextmanager
def counting_passes():
    """Lists how many rows each fused op takes the logits of."""
    rows, run = [], HeadCall.run

    def counted(call, op, x, recipe, ids, **options):
        taken = ids != options.get("ignore_index", -100)
        rows.append(int(taken.view(len(x), -1).any(1).sum()))
        return run(call, op, x, recipe, ids, **options)

    with mock.patch.object(HeadCall, "run", counted):
        yield rows
