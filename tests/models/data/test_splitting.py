"""Splitting pairs into training, validation and calibration sets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import split_pairs


def build_indexed_pairs(row_count, **id_arrays):
    """Return pairs whose frame and target are both the row's index."""
    row_indices = np.arange(row_count)
    return Pairs(row_indices, row_indices[:, None].astype(np.float32), **id_arrays)


def count_ids_in_each_set(data_split, ids):
    return [len(set(ids[pairs.row_indices])) for pairs in data_split]


@pytest.mark.parametrize(("id_field", "min_id_count"), [("group_ids", 10), ("sequence_ids", 17)])
@given(extra_id_count=st.integers(0, 30), seed=st.integers(0, 99))
def test_split_uses_each_row_once_and_divides_no_group_or_sequence(
    id_field, min_id_count, extra_id_count, seed
):
    id_count = min_id_count + extra_id_count
    ids = np.repeat(np.arange(id_count), 5)
    pairs = build_indexed_pairs(len(ids), **{id_field: ids})
    data_split = split_pairs(pairs, history_length=2, rng=np.random.default_rng(seed))
    row_indices = np.concatenate([subset.row_indices for subset in data_split])
    assert sorted(row_indices) == list(range(len(ids)))
    assert sum(count_ids_in_each_set(data_split, ids)) == id_count


def test_single_sequence_is_split_into_contiguous_chunks():
    pairs = build_indexed_pairs(1000, sequence_ids=np.zeros(1000))
    for subset in split_pairs(pairs, history_length=25, rng=np.random.default_rng(0)):
        for chunk in subset.iterate_chunks():
            assert (np.diff(chunk.frames) == 1).all()


def test_static_pose_is_never_in_two_sets():
    pose_count = 6
    pose_ids = np.repeat(np.arange(pose_count), 25)
    targets = pose_ids[:, None].astype(np.float32)
    pairs = Pairs(np.arange(len(pose_ids)), targets, sequence_ids=pose_ids)
    data_split = split_pairs(pairs, history_length=1, rng=np.random.default_rng(0))
    assert sum(count_ids_in_each_set(data_split, pose_ids)) == pose_count


def test_split_rejects_too_few_pairs_and_names_the_minimum():
    with pytest.raises(ValueError, match="at least 20 pairs; got 10"):
        split_pairs(build_indexed_pairs(10), history_length=1, rng=np.random.default_rng(0))


def test_calibration_holds_several_of_many_groups():
    group_ids = np.repeat(np.arange(40), 500)
    values = np.arange(len(group_ids), dtype=np.float32)[:, None]
    data_split = split_pairs(
        Pairs(values, values, group_ids=group_ids), 1, np.random.default_rng(0)
    )
    assert len(set(group_ids[data_split.calibration.row_indices])) == 8
