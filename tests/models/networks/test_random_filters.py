"""The baseline for classes of sequences."""

import pytest
import torch

from vlip.models.networks.baselines.random_filters import RandomFilters
from vlip.models.networks.delay_line import BatchDelayLine, StreamingDelayLine


def build_filters(image_shape, lookback, features):
    filters = RandomFilters(image_shape, lookback)
    filters.draw_filters(features, torch.zeros(image_shape))
    return filters


@pytest.mark.parametrize(
    ("image_shape", "feature_count", "lookback"),
    [((), 1, 1), ((), 200, 6), ((2, 4, 3), 24, 17), ((), 3, 40)],
)
def test_stream_equals_batch_and_reads_exactly_its_lookback(image_shape, feature_count, lookback):
    features = torch.randn(lookback + 30, feature_count, generator=torch.Generator().manual_seed(0))
    filters = build_filters(image_shape, lookback, features)

    def pool_last_row(rows):
        return filters.pool_responses(rows, BatchDelayLine(torch.arange(len(rows))))[-1]

    expected = pool_last_row(features)
    torch.testing.assert_close(
        pool_last_row(features[-lookback - 1 :]), expected, atol=1e-4, rtol=0
    )
    assert not torch.allclose(pool_last_row(features[-lookback:]), expected, atol=1e-4)

    state = torch.zeros(1, 1 << 17)
    for row in features.split(1):
        delay_line = StreamingDelayLine(state)
        actual = filters.pool_responses(row, delay_line)
        state = delay_line.build_next_state()
    torch.testing.assert_close(actual[0], expected, atol=1e-4, rtol=0)
