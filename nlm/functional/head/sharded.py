"""Log-probabilities and the loss over a sharded vocabulary.

Each rank takes a softmax over its own classes. With s the share of a shard in the total,
which its log-sum-exp gives, log p = log p(within the shard) + log s. Autograd does the rest.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nlm.functional.checks import check_values
from nlm.functional.head.arguments import labels_of
from nlm.functional.head.loss_terms import Reduction
from nlm.functional.head.shards import Local, log_shares


class _Joined(NamedTuple):
    logprobs: Tensor
    logsumexp: Tensor
    shares: Tensor  # (ranks, N), logarithms
    entropy: Tensor | None = None
    argmax: Tensor | None = None


def _join(head: Local, ids: Tensor, statistics: bool) -> _Joined:
    """`ids`, (N, K), are negative where ignored. A token without any has meaningless results."""
    shard, named, K = head.shard, ids >= 0, ids.shape[1]
    head, absent = head.nonempty()
    here = (ids >= shard.vocab_range.start) & (ids < shard.vocab_range.stop)
    # Another shard's id stands in as class 0, since its token needs this shard's sum too.
    own_ids = (ids - shard.vocab_range.start).where(here, 0).where(named, -100)
    own_logprobs, own_entropy, own_lse, own_argmax = head.run(
        "logprobs", own_ids, k=K, batch_invariant=True
    )
    columns = [own_lse + absent, (ids.sum(1) % 2**24).to(absent.dtype)]
    if statistics:
        with torch.no_grad():
            max_logit = head.logit(own_argmax) + absent
        columns += [own_entropy, max_logit]
    found = shard.gather(torch.cat([own_logprobs.where(here, 0), torch.stack(columns, 1)], 1))
    sums, marks, *more = found[..., K:].unbind(-1)
    needs = "must be the same on every rank. Call a weight that FSDP shards through its module"
    check_values("the ids' sum", marks, marks == marks[0], needs)

    shares = log_shares(sums)
    owners = ids.clamp(min=0) // shard.largest
    logprobs = (found[..., :K].sum(0) + shares.T.gather(1, owners)).where(named, 0)
    joined = _Joined(logprobs, sums.logsumexp(0), shares)
    if not statistics:
        return joined
    entropies, maxima = more
    entropy = (shares.exp() * (entropies - shares.where(shares > -torch.inf, 0))).sum(0)
    best = shard.gather(own_argmax + shard.vocab_range.start).gather(0, maxima.argmax(0)[None])[0]
    return joined._replace(entropy=entropy, argmax=best)


def logprobs(head: Local) -> list[Tensor]:
    assert head.inputs.ids is not None
    ids = labels_of("index", head.inputs.ids, head.options.ignore_index, head.shard.V)
    joined, counted = _join(head, ids, statistics=True), (ids >= 0).any(1)
    assert joined.entropy is not None and joined.argmax is not None
    each = (joined.entropy, joined.logsumexp, joined.argmax)
    return [joined.logprobs, *(values.where(counted, 0) for values in each)]


def _smoothing_term(head: Local, counted: Tensor, classes: Tensor, shares: Tensor) -> Tensor:
    """The mean of -classes · log p over the vocabulary, which takes a second pass."""
    shard, own = head.shard, classes[head.shard.vocab_range]
    head, _ = head.nonempty()
    weight = own if len(own) else own.new_zeros(1)
    [within] = head.run("cross_entropy", torch.where(counted, 0, -100), weight, label_smoothing=1.0)
    totals = pad(classes, (0, len(shares) * shard.largest - shard.V)).view(len(shares), -1).sum(1)
    between = totals[:, None] * shares.where(totals[:, None] != 0, 0)
    return (shard.gather(len(own) * within) - between).sum(0) / shard.V


def cross_entropy(head: Local) -> list[Tensor]:
    inputs, options, V = head.inputs, head.options, head.shard.V
    class_weight, token_weight = inputs.class_weight, inputs.token_weight
    assert inputs.ids is not None
    labels = labels_of("target", inputs.ids, options.ignore_index, V)
    if token_weight is not None:
        labels = labels.masked_fill(token_weight == 0, -1)
    counted, joined = labels >= 0, _join(head, labels[:, None], options.return_stats)
    losses, target_weight = -joined.logprobs[:, 0], None
    weights = (counted if token_weight is None else token_weight.where(counted, 0)).to(losses.dtype)
    classes = losses.new_ones(V) if class_weight is None else class_weight.to(losses)
    if class_weight is not None:
        target_weight = classes[labels.clamp(min=0)].where(counted, 0)
        losses = losses * target_weight
    if epsilon := options.label_smoothing:
        uniform = _smoothing_term(head, counted, classes, joined.shares)
        losses = (1 - epsilon) * losses + epsilon * uniform
    loss = Reduction.of(weights, options.reduction, target_weight)(losses)
    if options.z_loss:
        loss = loss + options.z_loss * Reduction.of(weights, options.reduction)(joined.logsumexp**2)
    if joined.entropy is None or joined.argmax is None:
        return [loss]
    reduce = Reduction.of(counted.to(losses.dtype), options.reduction)
    return [loss, reduce(joined.entropy.detach()), reduce(joined.argmax == labels)]
