"""Telling which way deferred logits were served: fused, row-wise or built."""

import contextlib
from unittest import mock

import pytest
import torch

import nlm
from nlm.deferred import call, expression, terms
from nlm.deferred.call import HeadCall
from nlm.deferred.gradients import DeferredHead
from nlm.deferred.storage import Storage


@contextlib.contextmanager
def _deferring(*forbidden):
    with contextlib.ExitStack() as stack:
        for owner, name in forbidden:
            error = AssertionError("it built the logits")
            stack.enter_context(mock.patch.object(owner, name, side_effect=error))
        apply = mock.patch.object(DeferredHead, "apply", wraps=DeferredHead.apply)
        deferred = stack.enter_context(apply)
        yield
    assert deferred.called, "a plain head built the logits"


def no_logits():
    """Fails unless the fused ops do everything: no block of logits or of their gradient is made."""
    return _deferring((expression, "sweep"), (terms, "sweep"))


@contextlib.contextmanager
def not_built():
    """Fails if a head gives real logits, or if deferred ones or their gradient are built whole."""
    backward = DeferredHead.backward

    def checked(ctx, upstream):
        assert type(upstream) is not torch.Tensor, "it built the logits' gradient"
        return backward(ctx, upstream)

    with _deferring((Storage, "build")), mock.patch.object(DeferredHead, "backward", checked):
        yield


@contextlib.contextmanager
def warns_once(cause):
    with pytest.warns(nlm.LogitsBuiltWarning, match=f"nlm did not fuse .*{cause}") as caught:
        yield caught
    assert sum(each.category is nlm.LogitsBuiltWarning for each in caught) == 1


@contextlib.contextmanager
def counting_passes():
    """Lists how many rows each fused op takes the logits of."""
    rows, run = [], HeadCall.run

    def counted(self, op, logits, ids, *others, **options):
        rows.append(int((ids != options["ignore_index"]).view(len(ids), -1).any(1).sum()))
        return run(self, op, logits, ids, *others, **options)

    with mock.patch.object(HeadCall, "run", counted):
        yield rows


@contextlib.contextmanager
def counting_gemms():
    """Lists how many rows each GEMM has that makes logits for a row-wise pass."""
    rows, linear = [], call._linear
    with mock.patch.object(call, "_linear", lambda x, *a: rows.append(len(x)) or linear(x, *a)):
        yield rows
