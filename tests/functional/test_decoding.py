"""Top-k and sampling."""

import math

import pytest
import torch

from nlm import functional as F
from nlm.functional.head import sampling
from nlm.functional.head.backend import backend_of
from nlm.reference import exact
from tests.contract.checks import guarded_allocations, leaves
from tests.contract.ops import TOPK, Blocks, each_dtype, planned
from tests.contract.test_accuracy import far_apart, misaligned, sliced, transposed
from tests.contract.test_citizenship import Calls, needs_gpu

FILTERS = {
    "plain": {},
    "top-k": {"top_k": 6},
    "top-p": {"top_p": 0.6},
    "min-p": {"min_p": 0.25},
    "top-k-top-p": {"top_k": 9, "top_p": 0.75},
    "top-p-min-p": {"top_p": 0.9, "min_p": 0.25},
}
each_filter = pytest.mark.parametrize("filters", FILTERS.values(), ids=FILTERS)


def sample(route, tensors, **options):
    with guarded_allocations():
        drawn = F.linear_sample(**tensors, **options)
    assert ("nlm_lse_partials" in route.launched) == route.kernels
    return drawn


def repeated(route, logits, N):
    """N tokens with the same logits."""
    zeros = torch.zeros(len(logits), 8, device=route.device)
    x = torch.ones(N, 8, device=route.device)
    return {"input": x, "linear_weight": zeros, "linear_bias": logits.to(route.device)}


def surprise(tokens, probabilities):
    """The p-value of Pearson's chi-squared test. Rare words are pooled, and cut ones give 0."""
    counts = torch.bincount(tokens, minlength=len(probabilities)).double().cpu()
    expected = probabilities.cpu() * len(tokens)
    if counts[expected == 0].any():
        return 0.0
    rare = expected < 5
    counts, expected = (torch.cat([v[~rare], v[rare].sum()[None]]) for v in (counts, expected))
    statistic = ((counts - expected) ** 2 / expected)[expected > 0]
    freedom = torch.tensor((len(statistic) - 1) / 2, dtype=torch.float64)
    return torch.special.gammaincc(freedom, statistic.sum() / 2).item()


@each_filter
def test_the_samples_distribution(route, filters):
    """Likely words share subtiles and lie in different ones. A wrong temperature fails the test."""
    interpreted = route.kernels and route.device == "cpu"
    V, N = (200, 300) if interpreted else (5000, 6000)
    logits = torch.randn(V) - math.log(V)
    likely = torch.tensor([0, 1, 63, 64, 70, 130, V // 2, V // 2 + 1, V - 2, V - 1])
    logits[likely] = torch.linspace(1.2, -0.6, 10)[torch.randperm(10)]
    tensors = repeated(route, logits, N)
    drawn = sample(route, tensors, temperature=0.8, **filters)
    tensors["input"] = tensors["input"][0]

    def distribution(temperature):
        return exact.sampling_probabilities(**tensors, temperature=temperature, **filters)

    assert surprise(drawn.tokens, distribution(0.8)) > 1e-3
    assert surprise(drawn.tokens, distribution(0.35 if interpreted else 0.6)) < 1e-3
    wanted = exact.linear_log_softmax(**tensors, temperature=0.8)[drawn.tokens]
    torch.testing.assert_close(drawn.logprobs, wanted.float())


@pytest.mark.parametrize("filters", [{"top_p": 0.5}, {"min_p": 0.6}, {"top_k": 7000}], ids=str)
def test_a_sample_from_thousands_of_kept_words(route, filters):
    """No filter may stop at some number of candidates. Ranks are drawn as evenly as kept."""
    V, N = 20_000, 24 if route.kernels and route.device == "cpu" else 400
    tensors = repeated(route, torch.randperm(V) / V, N)
    tensors = {
        name: tensor.bfloat16() if name == "input" else tensor for name, tensor in tensors.items()
    }
    with torch.autocast(route.device, torch.bfloat16):
        tokens = F.linear_sample(**tensors, **filters).tokens
    kept = exact.sampling_probabilities(**tensors, **filters)[0] > 0
    ranks = V - tensors["linear_bias"][tokens] * V
    assert kept[tokens].all() and kept.sum() > 6000
    assert ranks.max() > 0.7 * kept.sum() and ranks.min() < 0.3 * kept.sum()


@each_dtype()
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-45}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}],
    ids=str,
)
def test_every_way_to_a_greedy_sample(route, dtype, options):
    tensors = TOPK.tensors(route, dtype, (5, 24, 300))
    tensors["linear_bias"] -= 100
    drawn = sample(route, tensors, softcap=500.0, **options)
    best = exact.linear_log_softmax(**tensors, softcap=500.0).max(1)
    assert torch.equal(drawn.tokens, best.indices)
    wanted = best.values * (options != {"temperature": 1e-45})
    torch.testing.assert_close(drawn.logprobs, wanted.float(), rtol=0, atol=2e-4)


@each_filter
def test_a_sample_with_a_temperature_for_each_row(route, filters):
    tensors = TOPK.tensors(route, size=(12, 24, 300))
    tensors["input"] = tensors["input"].view(3, 4, 24)
    temperature = torch.tensor([0, 0.5, 1, 30], device=route.device).expand(3, 4)
    with planned(None, Blocks(5, 0)):
        drawn = sample(route, tensors, temperature=temperature, **filters)
    assert torch.equal(drawn.tokens[:, 0], exact.logits(**tensors).argmax(-1)[:, 0])
    head = tensors | {"temperature": temperature.where(temperature > 0, 1)[..., None]}
    index = drawn.tokens[..., None]
    assert exact.sampling_probabilities(**head, **filters).gather(-1, index).all()
    wanted = exact.linear_log_softmax(**head).gather(-1, index)[..., 0]
    torch.testing.assert_close(drawn.logprobs, wanted.float())


def for_each_row(route, rows, V):
    """The keywords of a batch whose rows have these filters."""
    off = {"top_k": V, "top_p": 1.0, "min_p": 0.0}
    names = {name for row in rows for name in row}
    return {n: torch.tensor([row.get(n, off[n]) for row in rows]).to(route.device) for n in names}


@pytest.mark.parametrize("names", [FILTERS, ("plain", "top-p"), ("min-p", "plain")], ids=len)
def test_filters_and_consecutive_seeds_for_each_row_give_each_distribution(route, names):
    V, each = 70, 100 if route.kernels and route.device == "cpu" else 3000
    rows = [FILTERS[name] for name in names] * each
    logits = torch.cat([torch.linspace(1.2, -0.6, 10), torch.randn(V - 10) - 4])[torch.randperm(V)]
    tensors, seed = repeated(route, logits, len(rows)), torch.arange(len(rows), device=route.device)
    tokens = sample(route, tensors, seed=seed, **for_each_row(route, rows, V)).tokens
    tensors["input"] = tensors["input"][0]
    for name, own in zip(names, tokens.view(each, -1).T, strict=True):
        assert surprise(own, exact.sampling_probabilities(**tensors, **FILTERS[name])) > 1e-3, name


@pytest.mark.parametrize("filtered", [False, True])
def test_a_seeded_row_draws_the_same_token_in_any_batch(route, filtered):
    N, V = 18, 300 if route.kernels else 5000
    tensors = TOPK.tensors(route, torch.bfloat16, (N, 8, V), spread=0.5)
    rows = {"input": tensors["input"], "seed": torch.arange(N, device=route.device) * 2**40 - 7}
    rows |= for_each_row(route, [*FILTERS.values()] * 3, V) if filtered else {}
    state, tokens = torch.get_rng_state(), sample(route, tensors | rows).tokens
    for chosen in ([4], [17, 0, 2]):
        some = {name: values[chosen] for name, values in rows.items()}
        assert torch.equal(sample(route, tensors | some).tokens, tokens[chosen])
    with planned(None, Blocks(5, 0)):
        assert torch.equal(sample(route, tensors | rows).tokens, tokens)
    assert (sample(route, tensors | rows | {"seed": rows["seed"] + 1}).tokens != tokens).sum() > 9
    assert torch.equal(state, torch.get_rng_state())


def test_a_seed_gives_splitmix64s_numbers():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # for the seed 0
    found = sampling._uniform(torch.ones(1, 1), False, None, torch.tensor([0]))
    assert (found[0] * 2**24).tolist() == [number >> 40 for number in published]


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"top_k": torch.tensor([1, 0])}, "top_k holds 0, and must be from 1 to 9"),
        ({"top_k": torch.tensor([1.0, 2.0])}, "top_k has dtype torch.float32"),
        ({"top_p": torch.tensor([0.5, torch.nan])}, "top_p holds nan"),
        ({"min_p": torch.tensor([0.5])}, r"min_p has shape \(1,\), and needs \(2,\)"),
        ({"seed": 3}, "seed is a int, and must be a tensor"),
        ({"seed": torch.tensor(1), "generator": torch.Generator()}, "must be None with a seed"),
    ],
)
def test_wrong_values_for_each_row(fallback, options, cause):
    with pytest.raises(ValueError, match=cause):
        F.linear_sample(torch.ones(2, 4), torch.ones(9, 4), **options)


@pytest.mark.parametrize("filters", [{}, FILTERS["top-k-top-p"]], ids=["plain", "filtered"])
def test_a_seeded_sample_repeats(route, filters):
    tensors, generator = (
        TOPK.tensors(route, size=(8, 8, 90), spread=0.5),
        torch.Generator(route.device),
    )
    state = torch.get_rng_state()
    first, second = (
        sample(route, tensors, generator=generator.manual_seed(1), **filters) for _ in "12"
    )
    third = sample(route, tensors, generator=generator, **filters)
    assert torch.equal(first.tokens, second.tokens) and not torch.equal(first.tokens, third.tokens)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
@each_filter
def test_a_sample_is_never_a_banned_word(route, monkeypatch, uniform, filters):
    logits = torch.full((300,), -torch.inf)
    logits[[70, 71, 200]] = torch.tensor([0.3, 0.1, 0.2])
    monkeypatch.setattr(
        torch, "rand", lambda shape, **options: torch.full(shape, uniform, **options)
    )
    assert sample(route, repeated(route, logits, 1), **filters).tokens.item() in (70, 71, 200)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, *FILTERS.values()], ids=["greedy", *FILTERS]
)
def test_a_row_without_a_distribution_samples_minus_one(route, options):
    tensors = TOPK.tensors(route, size=(3, 8, 150))
    tensors["input"][1, 2] = torch.nan
    drawn = sample(route, tensors, **options)
    assert (drawn.tokens == -1).tolist() == drawn.logprobs.isnan().tolist() == [False, True, False]
    tensors["linear_bias"][:] = -torch.inf
    drawn = sample(route, tensors, **options)
    assert (drawn.tokens == -1).all() and drawn.logprobs.isnan().all()
    best = F.linear_topk(k=4, **tensors)
    assert best.logprobs.isnan().all() and ((best.indices >= 0) & (best.indices < 150)).all()


@pytest.mark.parametrize("layout", [transposed, sliced, misaligned, far_apart])
def test_a_sample_at_any_stride(route, layout):
    tensors = TOPK.tensors(route, torch.bfloat16, (3, 24, 75))
    moved = {name: layout(t) if t.dim() == 2 else t for name, t in tensors.items()}
    tokens = []
    for each in (tensors, moved):
        torch.manual_seed(2)
        tokens.append(sample(route, each, top_p=0.9).tokens)
    assert torch.equal(*tokens)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_sample_without_filters_stores_no_scores(route, monkeypatch, temperature):
    launchers, stores = backend_of(route.kernels), []
    plain = launchers.lse_forward
    monkeypatch.setattr(
        launchers, "lse_forward", lambda *args: stores.append(args[2]) or plain(*args)
    )
    drawn = sample(route, leaves(TOPK.tensors(route)), temperature=temperature, top_p=1.0, min_p=0)
    assert stores == [None] and not drawn.logprobs.requires_grad
    assert route.launched == ["nlm_lse_partials", "nlm_lse_reduce"] * route.kernels


@pytest.mark.parametrize("k", [1, 17, 128, 129, 700])
def test_topk_of_any_k(route, k):
    """Some subtiles hold many of the best words, and some none."""
    tensors = TOPK.tensors(route, size=(2, 8, 700))
    tensors["linear_bias"][100:140] += 6
    with guarded_allocations():
        best = F.linear_topk(k=k, **tensors)
    logprobs, indices = exact.linear_topk(k=k, **tensors)
    assert torch.equal(best.indices, indices)
    torch.testing.assert_close(best.logprobs, logprobs.float())


def test_topk_among_equal_and_banned_words(route):
    logits = torch.full((2000,), -torch.inf)
    logits[300::100], logits[5] = 1.0, 2.0
    best = F.linear_topk(k=20, **repeated(route, logits, 1))
    assert best.indices.unique().numel() == 20
    assert logits[best.indices[0].cpu()].tolist() == [2.0] + [1.0] * 17 + [-math.inf] * 2
    assert best.logprobs[0, 18:].tolist() == [-math.inf] * 2
    logits[5] = 0
    assert sample(route, repeated(route, logits, 1), temperature=0).tokens.item() == 300


@pytest.mark.parametrize(
    "name, value",
    [
        ("temperature", -0.5),
        ("top_k", 0),
        ("top_k", 76),
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("memory_budget", 9),
    ],
)
def test_a_wrong_sample_option(route, name, value):
    with pytest.raises(ValueError, match=f"^{name} is {value}.*, and (must|needs)"):
        F.linear_sample(**TOPK.tensors(route), **{name: value})
    assert not route.launched


def test_wrong_sample_tensors(fallback):
    x, weight = torch.ones(2, 8), torch.ones(5, 8)
    with pytest.raises(ValueError, match="temperature holds -1.0, and must be finite"):
        F.linear_sample(x, weight, temperature=torch.tensor([1.0, -1.0]))
    with pytest.raises(ValueError, match=r"temperature has shape \(3,\), and needs \(2,\)"):
        F.linear_sample(x, weight, temperature=torch.ones(3))
    with pytest.raises(TypeError, match="generator is a int, and must be a torch.Generator"):
        F.linear_sample(x, weight, generator=3)
    with pytest.raises(ValueError, match="needs a class to draw"):
        F.linear_sample(x, weight[:0])
    assert F.linear_sample(x[:0], weight).tokens.shape == (0,)
    assert F.linear_sample(x[0].double(), weight.double()).logprobs.dtype == torch.float64
    assert F.linear_sample(x.to("meta"), weight.to("meta"), top_p=0.5).tokens.shape == (2,)


def test_a_sample_compiles_whole_and_passes_opcheck(route):
    torch.compiler.reset()

    def draw(**tensors):
        return F.linear_sample(**tensors, top_k=9, top_p=0.8)

    compiled = torch.compile(draw, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((3, "default"), (5, "fail_on_recompile")):
        tensors = TOPK.tensors(route, size=(rows, 8, 70))
        tensors["temperature"] = torch.arange(rows, device=route.device) / 2
        tensors["min_p"] = tensors["temperature"] / 8
        results = []
        for function in (draw, compiled):
            torch.manual_seed(3)
            with torch.compiler.set_stance(stance):
                results.append(function(**tensors))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    with Calls() as calls:
        draw(
            **{
                name: t[:2] if name in ("input", "temperature", "min_p") else t
                for name, t in tensors.items()
            }
        )
    torch.library.opcheck(*calls.ours[0])


@needs_gpu
def test_a_sample_with_a_generator_on_another_device(kernels):
    with pytest.raises(ValueError, match="generator is on cpu, and needs cuda"):
        F.linear_sample(**TOPK.tensors(kernels), generator=torch.Generator())


@needs_gpu
@each_filter
def test_each_replay_of_a_cuda_graph_draws_a_fresh_sample(kernels, filters):
    tensors, graph = (
        TOPK.tensors(kernels, torch.bfloat16, (64, 24, 300), 0.3),
        torch.cuda.CUDAGraph(),
    )
    F.linear_sample(**tensors, **filters)
    with torch.cuda.graph(graph):
        tokens = F.linear_sample(**tensors, **filters).tokens
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert not torch.equal(first, tokens)
    assert exact.sampling_probabilities(**tensors, **filters).gather(1, tokens[:, None]).all()
