"""The training methods, which differ in the source of the training data (thesis 3.2, 3.3.3)."""

from collections.abc import Sequence

from vlip.models.core.problem import Problem
from vlip.models.data.pairs import Pairs
from vlip.models.forward.gp.model import MIN_PAIR_COUNT
from vlip.models.forward.linear import fit_linear_model
from vlip.models.sensors import get_front_end_sensor

# What each method trains on.
METHOD_DESCRIPTIONS = {
    "vici": "a forward model that was learned from the pairs",
    "device": "the high-fidelity simulator",
    "simulator": "the low-fidelity simulator",
    "pairs": "the pairs alone",
    "mixed": "the pairs and the low-fidelity simulator's frames",
    "tae": "the unlabelled frames alone",
    "prior": "the clean images alone",
    "init": "the pairs, starting from an earlier model",
}
METHOD_REQUIREMENTS = {
    "vici": f"at least {MIN_PAIR_COUNT} training pairs with every target labelled",
    "device": "a built-in sensor, with its own simulator",
    "simulator": "a prior and a simulator",
    "pairs": "pairs",
    "mixed": "pairs and a simulator",
    "tae": "`unlabelled=` frames alone",
    "prior": "a `prior=` of images alone",
    "init": "a model as `init=`",
}
SUPERVISED_METHODS = ("vici", "device", "simulator", "pairs", "mixed")  # in order of preference
METHODS_WITHOUT_DATA_GENERATOR = ("pairs", "tae", "prior")
SMALL_DATASET_POSE_COUNT = 60
# With more independent pairs and no simulator, a forward model adds little to the kernel baseline.
FORWARD_MODEL_PAIR_COUNT = 1000
LARGE_DATASET_PAIR_COUNT = 2000


def select_candidate_methods(
    requested_method: str,
    task_methods: Sequence[str],
    problem: Problem,
    training_pairs: Pairs | None,
) -> list[str]:
    """Return the methods to train with. If there are several, the validation error decides.

    Args:
        requested_method: A key of `METHOD_DESCRIPTIONS`, or "auto".
        task_methods: The methods that the problem's task supports, in order of preference.
        problem: The problem, with the prior that training will use.
        training_pairs: The training part of the pairs, if there are any.

    Raises:
        ValueError: The method is unknown, or the data that it requires are missing.
    """
    if len(task_methods) == 1:
        [method] = task_methods
        if requested_method not in ("auto", method):
            raise ValueError(
                f"`method={requested_method!r}` does not apply to a model that is trained on "
                f"{METHOD_DESCRIPTIONS[method]}; drop `method=`"
            )
        return [method]

    feasible_methods = _list_feasible_methods(task_methods, problem, training_pairs)
    if requested_method == "auto":
        return _select_automatically(feasible_methods, problem, training_pairs)
    if requested_method not in METHOD_DESCRIPTIONS:
        raise ValueError(
            f"`method=` must be one of auto, {', '.join(METHOD_DESCRIPTIONS)}; "
            f"got {requested_method!r}"
        )
    if requested_method not in feasible_methods:
        raise ValueError(
            f"`method={requested_method!r}` requires {METHOD_REQUIREMENTS[requested_method]}"
        )
    return [requested_method]


def _list_feasible_methods(
    methods: Sequence[str], problem: Problem, training_pairs: Pairs | None
) -> list[str]:
    """Return those of the supervised `methods` whose `METHOD_REQUIREMENTS` are met."""
    has_pairs = bool(training_pairs)
    can_simulate = problem.prior is not None and problem.simulator is not None
    labelled_count = len(training_pairs.select_labelled()) if training_pairs else 0
    is_feasible = {
        "vici": problem.prior is not None and labelled_count >= MIN_PAIR_COUNT,
        "device": problem.sample_high_fidelity is not None,
        "simulator": can_simulate,
        "pairs": has_pairs,
        "mixed": can_simulate and has_pairs,
    }
    return [method for method in methods if is_feasible[method]]


def _select_automatically(
    feasible_methods: list[str], problem: Problem, training_pairs: Pairs | None
) -> list[str]:
    if not feasible_methods:
        raise ValueError(
            "there are no training data; pass `pairs=`, or both `prior=` and `simulator=`"
        )
    sensor = get_front_end_sensor(problem.spec.front_end)
    if sensor and sensor.choose_method:
        sensor_method = sensor.choose_method(problem)
        if sensor_method in feasible_methods:
            return [sensor_method]
    preferred_method = feasible_methods[0]
    if problem.sample_high_fidelity or not training_pairs:
        return [preferred_method]

    suits_forward_model = sensor is None or sensor.suits_generic_forward_model
    can_use_vici = "vici" in feasible_methods
    has_few_poses = (
        training_pairs.has_static_poses
        and training_pairs.sequence_count <= FORWARD_MODEL_PAIR_COUNT
    )
    if can_use_vici and suits_forward_model and has_few_poses:
        return ["vici"]  # a network would memorise the few distinct poses
    if can_use_vici and len(training_pairs) <= SMALL_DATASET_POSE_COUNT:
        return ["vici"]  # there are too few validation pairs to compare two methods
    if problem.simulator is None:
        labelled_pairs = training_pairs.select_labelled()
        if can_use_vici and fit_linear_model(problem.spec, labelled_pairs):
            return ["vici"]
        if len(labelled_pairs) > FORWARD_MODEL_PAIR_COUNT or not suits_forward_model:
            return ["pairs"]
    if preferred_method == "pairs":
        return ["pairs"]
    return [preferred_method, "pairs"]
