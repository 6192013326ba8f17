"""Sampling examples of targets from a prior that is a function or a distribution.

Distributions are recognised by their methods, so neither SciPy nor torch is imported for another.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.random import Generator

from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.models.core.simulator import describe_exception
from vlip.models.data.empirical_prior import MIN_UNSMOOTHED_EXAMPLE_COUNT
from vlip.pipeline.workflows.interactive.inputs import (
    convert_to_array,
    get_column_names,
    is_array_like,
)

# Examples, a function or a distribution. SciPy's and torch's have no common base class.
type Prior = ArraySource | Callable[..., Any] | Sequence[Any] | Any
type Examples = dict[str, Any]  # `targets`, and any of its metadata

PROBE_ROW_COUNT = 7  # unlikely to be the size of another axis
MAX_EXAMPLE_VALUE_COUNT = 1 << 24
MAX_CALL_COUNT = 20_000  # of a function that returns one row
RNG_PARAMETER_NAMES = ("rng", "generator", "random_state")
FUNCTION_CONTRACT = "prior(count, rng) must return `count` rows of targets"


def sample_prior_examples(prior: Prior, seed: int) -> ArraySource:
    """Return examples from a function or from distributions, or `prior` if it holds examples."""
    parts = [prior]
    if isinstance(prior, dict | list | tuple):
        parts = list(prior.values() if isinstance(prior, dict) else prior)
    rng = np.random.default_rng(seed)
    if any(map(_is_distribution, parts)):
        names = list(prior) if isinstance(prior, dict) else None
        return _sample_examples(partial(_sample_distributions, parts, names, rng))
    if callable(prior):
        return _sample_function(prior, rng)
    if is_array_like(prior):
        return {"targets": convert_to_array(prior, "prior"), "names": get_column_names(prior)}
    return cast(ArraySource, prior)


def _is_distribution(value: object) -> bool:
    is_scipy = hasattr(value, "rvs") or (hasattr(value, "sample") and hasattr(value, "logpdf"))
    return is_scipy or _is_torch_distribution(value)


def _is_torch_distribution(value: object) -> bool:
    return hasattr(value, "sample") and hasattr(value, "log_prob")


def _sample_examples(
    sample_rows: Callable[[int], Examples], max_row_count: int = MIN_UNSMOOTHED_EXAMPLE_COUNT
) -> Examples:
    """Sample enough rows that training needs no smoothing, unless they take too much memory."""
    value_count = max(sample_rows(PROBE_ROW_COUNT)["targets"][0].size, 1)
    return sample_rows(min(max_row_count, max(MAX_EXAMPLE_VALUE_COUNT // value_count, 2)))


def _sample_function(function: Callable[..., Any], rng: Generator) -> Examples:
    """Call `function` with `rng` for a parameter of that name, and a row count for another."""
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    rng_keywords = {item.name: rng for item in parameters if item.name in RNG_PARAMETER_NAMES}
    others = [item for item in parameters if item.name not in rng_keywords]
    required = [item for item in others if item.default is item.empty]
    if len(required) == 2 and not rng_keywords:
        rng_keywords = {required[1].name: rng}

    def call_function(**count_keyword: int) -> Any:
        try:
            return function(**count_keyword, **rng_keywords)
        except Exception as error:
            raise ValueError(
                f"`prior=` raised {describe_exception(error)}; {FUNCTION_CONTRACT}"
            ) from error

    def sample_rows(row_count: int) -> Examples:
        if others:
            result = call_function(**{(required or others)[0].name: row_count})
        else:
            result = [convert_to_array(call_function(), "prior") for _ in range(row_count)]
            if result[0].ndim > 1:  # one image or several rows
                raise ValueError(
                    f"`prior=` takes no count, and returned the shape {result[0].shape}; "
                    f"{FUNCTION_CONTRACT}"
                )
        return _convert_function_result(result, row_count)

    return _sample_examples(sample_rows, MIN_UNSMOOTHED_EXAMPLE_COUNT if others else MAX_CALL_COUNT)


def _convert_function_result(result: Any, row_count: int) -> Examples:
    """Accept an array, a mapping with `targets`, or a mapping from each name to its values."""
    if not isinstance(result, Mapping):
        examples = {"targets": result, "names": get_column_names(result)}
    elif "targets" in result:
        examples = dict(result)
    else:
        columns = [convert_to_array(column, "prior") for column in result.values()]
        examples = {"targets": np.column_stack(columns), "names": list(result)}
    targets = convert_to_array(examples["targets"], "prior")
    if targets.shape[:1] != (row_count,):
        raise ValueError(
            f"`prior=` returned the shape {targets.shape} for a count of {row_count}; "
            f"{FUNCTION_CONTRACT}"
        )
    return examples | {"targets": targets}


def _sample_distributions(
    distributions: Sequence[Any], names: Sequence[str] | None, rng: Generator, row_count: int
) -> Examples:
    """Sample independent `distributions` as adjacent columns, whose bounds are their supports."""
    blocks = []
    bounds = []
    for distribution in distributions:
        if not _is_distribution(distribution):
            raise ValueError(
                f"each item of `prior=` must be a distribution; got {type(distribution).__name__}"
            )
        is_torch = _is_torch_distribution(distribution)
        sample = _sample_torch_distribution if is_torch else _sample_scipy_distribution
        try:
            values, support = sample(distribution, rng, row_count)
        except TypeError as error:
            raise ValueError(
                f"sampling `prior=` raised {describe_exception(error)}; pass distributions with "
                "their parameters, such as scipy.stats.uniform(0, 1)"
            ) from error
        blocks.append(values if values.ndim > 1 else values[:, None])
        row_shape = blocks[-1].shape[1:]
        bounds.append([np.broadcast_to(bound, row_shape).ravel() for bound in support])

    low, high = np.concatenate(bounds, axis=1, dtype=float)
    if len(blocks) == 1 and names is None:
        return {"targets": blocks[0], "low": low, "high": high}
    targets = np.hstack([block.reshape(row_count, -1) for block in blocks])
    examples = {"targets": targets, "low": low, "high": high}
    return examples if names is None else examples | {"names": _expand_names(names, blocks)}


def _expand_names(names: Sequence[str], blocks: Sequence[np.ndarray]) -> list[str]:
    """Return a name for each column: a multivariate distribution `x` gives `x[0]`, `x[1]`."""
    column_names = []
    for name, block in zip(names, blocks, strict=True):
        size = block[0].size
        column_names += [name] if size == 1 else [f"{name}[{index}]" for index in range(size)]
    return column_names


def _sample_scipy_distribution(
    distribution: Any, rng: Generator, row_count: int
) -> tuple[np.ndarray, Sequence[Any]]:
    """Return the samples, and the support's lower and upper bounds, which are NaN if unknown."""
    support = distribution.support() if hasattr(distribution, "support") else (math.nan, math.nan)
    if not hasattr(distribution, "rvs"):  # the classes of SciPy 1.15, such as `Normal`
        return distribution.sample(row_count, rng=rng).astype(float), support
    batch_shape = np.broadcast(*support).shape  # that of the parameters
    size = (row_count, *batch_shape) if batch_shape else row_count
    return distribution.rvs(size=size, random_state=rng).astype(float), support


def _sample_torch_distribution(
    distribution: Any, rng: Generator, row_count: int
) -> tuple[np.ndarray, Sequence[Any]]:
    """Do the same as `_sample_scipy_distribution`, and restore the state of torch's generator."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(1 << 62)))
        values = convert_to_array(distribution.sample((row_count,)), "prior")
    constraint = getattr(distribution, "support", None)
    while base_constraint := getattr(constraint, "base_constraint", None):  # as of `Independent`
        constraint = base_constraint
    bounds = [getattr(constraint, name, math.nan) for name in ("lower_bound", "upper_bound")]
    return values.astype(float), [convert_to_array(bound, "prior") for bound in bounds]
