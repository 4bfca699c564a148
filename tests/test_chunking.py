"""Chunks cover every item once, and stay within their budget."""

import pytest

from fastgd.chunking import ChunkBudget, compute_chunk_size, iterate_chunks


@pytest.mark.parametrize(("elements_per_item", "expected"), [(1, 100), (7, 14), (100, 1), (101, 1), (0, 100)])
def test_chunk_size_is_largest_within_budget_and_at_least_one(elements_per_item, expected):
    assert compute_chunk_size(elements_per_item, 100) == expected


@pytest.mark.parametrize(
    ("item_count", "expected"), [(0, []), (2, [(0, 2)]), (6, [(0, 3), (3, 6)]), (7, [(0, 3), (3, 6), (6, 7)])]
)
def test_chunks_are_consecutive_and_end_at_item_count(item_count, expected):
    assert [(chunk.start, chunk.stop) for chunk in iterate_chunks(item_count, 3, 10)] == expected


@pytest.mark.parametrize("budget", ChunkBudget)
def test_chunk_bounds_are_python_integers(budget):
    first, second = iterate_chunks(budget + 1, 1, budget)
    assert (first.stop, second.stop) == (budget, budget + 1)
    assert type(first.stop) is int
