"""Operations on factors, against the same operations on dense updates."""

import torch
from fixtures.bases import compute_dense_updates, make_random_adapter
from hypothesis import given
from hypothesis import strategies as st

LAYOUT = {"q": (6, 5), "k": (3, 7), "v": (4, 4)}


@st.composite
def draw_adapter(draw):
    modules = draw(st.sets(st.sampled_from(list(LAYOUT)), min_size=1))
    layout = {name: LAYOUT[name] for name in sorted(modules)}
    return make_random_adapter(
        layout, draw(st.integers(0, 999)), rank=draw(st.integers(1, 8)), size=1
    )


@given(draw_adapter(), draw_adapter(), st.floats(-4, 4))
def test_weighted_difference_equals_dense_difference(first, second, weight):
    result = compute_dense_updates(first - weight * second)
    assert result.keys() == first.updates.keys() | second.updates.keys()
    first_dense, second_dense = map(compute_dense_updates, (first, second))
    for name, update in result.items():
        expected = first_dense.get(name, 0) - weight * second_dense.get(name, 0)
        torch.testing.assert_close(update, expected, atol=1e-4, rtol=1e-4)


@given(draw_adapter(), st.sampled_from([0, 1]))
def test_refactor_like_preserves_update_and_rank(adapter, size):
    for update in adapter.updates.values():
        reference = make_random_adapter(
            {"m": update.shape}, seed=1000, rank=update.rank, size=size
        ).updates["m"]
        result = update.refactor_like(reference)
        assert result.rank == update.rank
        torch.testing.assert_close(
            result.up @ result.down, update.up @ update.down, atol=1e-4, rtol=1e-4
        )
