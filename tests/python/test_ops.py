"""`treadle.ops` on NumPy and PyTorch. The distributions are checked in tests/sampling."""

import numpy as np
import pytest
import torch
from treadle import ops


def as_numpy(tensor):
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def on_host(array):
    return array.cpu() if torch.is_tensor(array) else torch.from_numpy(array)


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.needs_cuda)])
def given(request):
    """Turns a tensor into the kind of array under test."""
    torch.manual_seed(0)
    return as_numpy if request.param == "numpy" else lambda tensor: tensor.to(request.param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_row_has_its_own_settings(given, dtype):
    logits = torch.randn(1000).to(dtype).repeat(200, 1)
    logits[-1, 3] = torch.nan
    temperature = (torch.arange(200) >= 100).float()
    ids, valid = ops.sample(given(logits), temperature=given(temperature), top_k=3, seed=1)
    assert type(ids) is type(given(logits))
    assert set(ids[:100].tolist()) == {logits[0].argmax().item()}
    assert set(ids[100:-1].tolist()) == set(logits[0].topk(3).indices.tolist())
    assert valid.tolist() == [True] * 199 + [False]


def test_a_rows_seed_decides_its_draw(given):
    flat, seeds = given(torch.ones(8, 5000)), torch.arange(8)

    def draw(**settings):
        return ops.sample(probabilities=flat, **settings).ids.tolist()

    assert draw(seed=given(seeds)) == draw(seed=given(seeds.flip(0)))[::-1]
    assert draw(seed=3, offset=2) == draw(seed=3, offset=given(torch.full((8,), 2))) != draw(seed=3)
    assert draw() != draw()


def test_verify_stops_at_the_first_rejection(given):
    drafts = torch.tensor([[1, 2], [1, 2]], dtype=torch.int32)
    targets = torch.tensor([[1, 2, 3], [4, 2, 3]])
    result = ops.verify(given(torch.eye(5)[drafts]), given(drafts), given(torch.eye(5)[targets]))
    assert [part.tolist() for part in result] == [[[1, 2, 3], [4, -1, -1]], [2, 0], [2, 1], [1, 1]]


@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
def test_paged_attention_matches_dense_attention(given, head_size):
    queries = torch.randn(4, 4, head_size).bfloat16()
    keys, values = torch.randn(2, 5, 16, 2, head_size).bfloat16()
    sinks, rows = torch.randn(4), [(20, 3, [4, 1]), (5, 1, [2])]
    output = ops.paged_attention(
        given(queries), given(keys), given(values), rows, window=10, sinks=given(sinks)
    )
    places = [(start + i, pages) for start, count, pages in rows for i in range(count)]
    results = on_host(output).view(torch.bfloat16)
    for query, result, (position, pages) in zip(queries, results, places, strict=True):
        seen = slice(max(0, position - 9), position + 1)
        k, v = (
            x[pages].flatten(0, 1)[seen].repeat_interleave(2, 1).float() for x in (keys, values)
        )
        scores = torch.einsum("hd,khd->hk", query.float(), k) * head_size**-0.5
        scores = torch.cat([scores, sinks[:, None]], 1)
        expected = torch.einsum("hk,khd->hd", scores.softmax(1)[:, :-1], v)
        torch.testing.assert_close(result.float(), expected, atol=2**-7, rtol=2**-7)


def test_arrays_that_would_need_a_copy_are_refused(given):
    logits = given(torch.zeros(4, 6))
    for call, words in [
        (lambda: ops.sample(logits.T), "contiguous"),
        (lambda: ops.sample(given(torch.zeros(4, 6).double())), "float32"),
        (lambda: ops.sample(logits[0]), "2 axes"),
        (lambda: ops.sample(logits, top_p=given(torch.ones(3))), r"shape \[4\]"),
        (lambda: ops.sample(logits, top_k=given(torch.ones(4).long())), "int32"),
        (lambda: ops.sample(logits, top_p=[1.0] * 4), "must be an array"),
        (lambda: ops.sample(), "either"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_a_read_only_array_is_taken():
    logits = np.arange(6, dtype=np.float32).reshape(1, 6)
    logits.flags.writeable = False
    assert ops.sample(logits, temperature=0).ids.tolist() == [5]


def sample_from(scores):
    return ops.sample(scores.view(64, -1), top_p=0.9, seed=1).ids


def verify_with(scores):
    targets, drafts = scores.view(16, 2, -1), torch.zeros(16, 1, dtype=torch.int32, device="cuda")
    return ops.verify(scores.view(32, 1, -1)[:16], drafts, targets, seed=1).ids


def attend_over(cache):
    keys, values = cache.view(2, -1, 16, 2, 64)
    return ops.paged_attention(keys[0], keys, values, [(16, 16, [3, 1])])


@pytest.mark.needs_cuda
@pytest.mark.parametrize(
    ("operation", "dtype"),
    [(sample_from, torch.float32), (verify_with, torch.float32), (attend_over, torch.bfloat16)],
)
def test_cuda_work_reads_in_place_on_the_callers_stream(operation, dtype):
    """The input is written behind a long kernel, so work on any other stream would see zeros."""
    source = torch.rand(1 << 22, device="cuda").to(dtype)
    expected, late = operation(source), torch.zeros_like(source)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        late.copy_(source)
        result = operation(late)
        assert torch.equal(result, expected)
    assert torch.cuda.max_memory_allocated() - before < late.nbytes
