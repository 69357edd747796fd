"""The trace of a load, which needs no SGLang."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from streamer.integrations.sglang.completeness import strays
from streamer.integrations.sglang.tracing import Span, Trace

_SLICES = st.builds(slice, st.integers(0, 2), st.integers(3, 6), st.integers(1, 2))


@given(st.lists(st.tuples(_SLICES, _SLICES, _SLICES), max_size=4), st.permutations(range(3)))
def test_coverage_is_that_of_a_mask(boxes, order):
    mask = torch.zeros(2, 4, 3, 6)[1].permute(order)
    rest = [mask[:1], mask[:, :1], mask[..., :1]]  # With these, some cases are covered.
    views = [mask[box] for box in boxes] + rest
    for view in views:
        view.fill_(1)
    assert Span.of(mask).is_covered_by(map(Span.of, views)) == bool(mask.all())
    holes = [mask[i, j, k] for i, j, k in (mask == 0).nonzero().tolist()]
    assert Span.of(mask).is_covered_by(map(Span.of, views + holes))
    assert not holes or not Span.of(mask).is_covered_by(map(Span.of, views + holes[1:]))


def test_a_tensor_is_followed_through_views_and_casts():
    layer = torch.nn.Linear(4, 4)
    trace = Trace(layer)
    weights = {name: torch.ones(4, 4) for name in ("half", "changed", "ignored")}
    with trace:
        tagged = dict(trace.tag(weights.items()))
        layer.weight.data[:2].copy_(tagged["half"].data.t().to(torch.bfloat16)[2:])
        tagged["changed"][0].add_(1)
    assert dict(trace.copied) == {"half": 8, "changed": 16}
    assert trace.rewritten == {"changed"}
    assert trace.writes[trace.before["weight"][0]] == {Span(0, 32, ()): "half"}


def test_what_a_rank_rightly_ignores_is_no_stray():
    used = ["model.layers.0.mlp.up_proj.weight", "model.layers.0.attn.q_proj.qweight"]
    ignored = [
        "model.layers.1.mlp.up_proj.weight",  # Another pipeline stage's.
        "model.layers.0.mlp.experts.7.up_proj.weight",
        "model.layers.0.attn.q_proj.bias",  # GPTQ's zeros.
        "model.layers.0.attn.rotary_emb.inv_freq",
        "model.layers.2.mlp.up_proj.weight",  # A draft layer, as the next name shows.
        "model.layers.2.eh_proj.weight",
        "lm_head.weight",
    ]
    foreign = ["model.layers.0.attn.q_norm.weight", "model.layers.3.mlp.up_proj.weight"]
    assert strays(used + ignored + foreign, used, 2) == foreign
