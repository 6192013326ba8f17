"""What `plot_posterior` draws."""

import io

import numpy as np
import pytest
from matplotlib import pyplot

from vlip.pipeline import api

SAMPLES = np.random.default_rng(0).normal([10, -5], [1, 2], (4000, 2))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def get_drawn_interval(axes):
    span = axes.patches[0]
    return span.get_x(), span.get_x() + span.get_width()


def test_array_is_drawn_with_labels_truth_and_quantiles():
    figure = api.plot_posterior(SAMPLES, [11, -4], names=["$\\x$", "b"], units="mm", level=0.6827)
    first_histogram, scatter, second_histogram = figure.axes
    assert scatter.get_ylabel() == "b (mm)"
    assert get_drawn_interval(first_histogram) == pytest.approx((9, 11), abs=0.1)
    assert get_drawn_interval(second_histogram) == pytest.approx((-7, -3), abs=0.2)
    assert (scatter.lines[0].get_xdata()[0], scatter.lines[1].get_ydata()[0]) == (11, -4)
    figure.savefig(io.BytesIO(), dpi=30)  # fails if a name is parsed as mathtext


def test_results_and_answers_are_drawn_with_their_calibrated_interval(load_estimator):
    model, frames = load_estimator("mixture")
    results = api.infer(frames, model=model, level=0.8)
    answer = api.Tracker(model=model, level=0.8)(frames[1])
    expected = pytest.approx((results["lower"][1, 1], results["upper"][1, 1]), abs=1e-4)
    for source, index in ((results, 1), (dict(results), 1), (answer, None)):
        [axes] = api.plot_posterior(source, index=index, targets="target[1]").axes
        assert get_drawn_interval(axes) == expected
    with pytest.raises(ValueError, match="select one with `index=`"):
        api.plot_posterior(results)


def test_classes_are_bars_and_images_are_pictures(load_estimator):
    model, frames = load_estimator("classifier")
    results = api.infer(frames[0], model=model, level=0.5)
    [axes] = api.plot_posterior(results, "1").axes
    assert [bar.get_width() for bar in axes.patches] == sorted(results["mean"], reverse=True)

    model, frames = load_estimator("image-structured")
    results = api.infer(frames[0], model=model, level=0.5)
    [image] = api.plot_posterior(results).axes[1].images
    np.testing.assert_array_equal(image.get_array(), results["samples"][0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"samples": np.full((5, 2), np.nan)}, "no finite sample"),
        ({"truth": [1, 2, 3]}, "one value for each of 2 targets"),
        ({"names": ["a"]}, "1 items for 2 targets"),
        ({"targets": ["depth"]}, "no target 'depth'"),
        ({"targets": SAMPLES[0]}, "as `truth=`"),
    ],
)
def test_invalid_arguments_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        api.plot_posterior(**{"samples": SAMPLES} | keywords)
