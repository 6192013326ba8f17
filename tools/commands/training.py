"""The commands that fit, compile, recalibrate and evaluate models."""

import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlip.drivers.formats import FileFormat, detect_format
from vlip.models.core.task import Task
from vlip.models.deployment.model_file import Model
from vlip.models.utils.extras import has_extra
from vlip.models.utils.files import atomic_write, find_unused_path
from vlip.models.utils.outputs import stage_output
from vlip.tools.commands import options
from vlip.tools.console.terminal import open_progress_bars, print_lines
from vlip.tools.reports.baselines import format_comparison

DEFAULT_LEVEL = 0.9

ModelAndPairFiles = Annotated[
    list[Path] | None,
    Argument(metavar="[MODEL] [PAIRS]...", help="The same as --model and --pairs."),
]


def fit(
    out: options.OutputFile,
    # A shell expands `--pairs *.npz` into one option and several positional arguments.
    extra_pairs: Annotated[list[Path] | None, Argument(hidden=True)] = None,
    pairs: options.Pairs = None,
    prior: options.Prior = None,
    simulator: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="A function simulate(targets, rng).")
    ] = None,
    unlabelled: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="Noisy frames with NaN for missing values, to learn to impute."
        ),
    ] = None,
    empty: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Frames with no target, to learn the status absent."),
    ] = None,
    init: Annotated[
        Path | None, Option(metavar="MODEL", help="A model to fine-tune on the --pairs.")
    ] = None,
    noise: Annotated[
        float | None,
        Option(metavar="SD", help="The noise in --unlabelled frames; by default it is learned."),
    ] = None,
    sensor: options.Sensor = None,
    profile: options.Profile = None,
    name: Annotated[
        str | None, Option(metavar="NAME", help="The name of the model's stream.")
    ] = None,
    method: Annotated[
        str, Option(metavar="NAME", help="auto, vici, device, simulator, pairs or mixed.")
    ] = "auto",
    encoder: Annotated[str, Option(metavar="NAME", help="auto, dense or convolutional.")] = "auto",
    decoder: Annotated[
        str, Option(metavar="NAME", help="auto, vitamin, structured, diagonal or autoregressive.")
    ] = "auto",
    history: Annotated[
        int | None,
        Option(metavar="N", min=1, max=1024, help="Consecutive frames that the model reads."),
    ] = None,
    recurrent: Annotated[
        bool | None,
        Option(help="Keep a state for a whole sequence, and infer velocities; a radar's default."),
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Training steps.")] = None,
    batch: Annotated[int | None, Option(metavar="N", min=1, help="Frames in each step.")] = None,
    width: Annotated[int | None, Option(metavar="N", min=8, help="The network's width.")] = None,
    device: Annotated[str, Option(metavar="NAME", help="auto, cpu or cuda.")] = "auto",
    workers: options.WorkerCount = None,
    cluster: options.Cluster = None,
    seed: options.Seed = 0,
    column: options.ColumnRoles = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train and calibrate a model. After an interruption, the same command resumes.

    With --pairs rig.mcap:a,b it learns one model from several streams of a session.

    Example: vlip fit --pairs pairs.npz --simulator rough.py:simulate --out mine.vlip
    """
    from vlip.pipeline.workflows import fit as workflow

    pairs = [*(pairs or []), *(extra_pairs or [])]
    inputs = [*pairs, *(unlabelled or []), *(empty or []), prior, simulator, init, sensor, profile]
    checkpoint_directory = Path(f"{out}.checkpoint")
    try:
        with (
            stage_output(
                out,
                ".vlip",
                command="fit",
                inputs=inputs,
                overwrite=overwrite,
            ) as staging_path,
            open_progress_bars() as progress,
        ):
            model = workflow.fit(
                pairs=pairs,
                prior=prior,
                simulator=simulator,
                unlabelled=unlabelled,
                empty=empty,
                init=init,
                noise=noise,
                sensor=sensor,
                profile=profile,
                name=name,
                method=method,
                encoder=encoder,
                decoder=decoder,
                history=history,
                recurrent=recurrent,
                steps=steps,
                batch=batch,
                width=width,
                device=device,
                workers=workers,
                cluster=cluster,
                seed=seed,
                column=column,
                checkpoint=checkpoint_directory,
                progress=progress,
            )
            model.save(staging_path)
    except KeyboardInterrupt:
        print_lines(f"Stopped. The same command resumes from {checkpoint_directory}")
        raise
    _print_training_summary(model, is_noise_learned=noise is None)
    _print_calibration_summary(model, out)
    if has_extra("compile"):
        _compile_summary_kernel(model)


def compile(
    model: Annotated[Path, Argument(metavar="MODEL", help="A .vlip file.")],
    samples: options.SampleCount = 128,
    out: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Where to write the kernels; by default your cache."),
    ] = None,
) -> None:
    """Compile fused kernels, with which a model runs faster on this machine's CPU.

    Example: vlip compile mine.vlip
    """
    from vlip.pipeline.workflows.performance.compile import compile_model

    kernel_paths = compile_model(model, samples=samples, directory=out)
    for path in kernel_paths:
        print_lines(f"Wrote {path}")
    if not kernel_paths:
        print_lines("No kernel is faster than ONNX Runtime for this model")


def calibrate(
    out: options.OutputFile,
    inputs: ModelAndPairFiles = None,
    model: options.ModelFile = None,
    pairs: options.Pairs = None,
    unlabelled: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Frames of a target at varied poses, to correct drift."),
    ] = None,
    empty: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Frames with no target, to correct drift.")
    ] = None,
    sensor: options.Sensor = None,
    profile: options.Profile = None,
    level: Annotated[
        float, Option(metavar="P", help="The highest level that you will use.")
    ] = DEFAULT_LEVEL,
    column: options.ColumnRoles = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Correct a model for drift and bias, and restore its coverage, without training.

    Example: vlip calibrate --model mine.vlip --pairs today.npz --out today.vlip
    """
    from vlip.pipeline.workflows import calibrate as workflow

    model, pairs = _merge_positional_inputs(inputs, model, pairs)
    with stage_output(
        out,
        ".vlip",
        command="calibrate",
        inputs=[*pairs, *(unlabelled or []), *(empty or []), model],
        auxiliary_inputs=[profile],
        overwrite=overwrite,
    ) as staging_path:
        calibrated_model = workflow.calibrate(
            model,
            pairs,
            level=level,
            unlabelled=unlabelled,
            empty=empty,
            sensor=sensor,
            profile=profile,
            column=column,
        )
        calibrated_model.save(staging_path)
    max_level = calibrated_model.calibration.max_level
    print_lines(f"Wrote {out}, which supports levels up to {max_level:.4f}")


def evaluate(
    inputs: ModelAndPairFiles = None,
    model: options.ModelFile = None,
    pairs: options.Pairs = None,
    sensor: options.Sensor = None,
    profile: options.Profile = None,
    out: Annotated[
        Path | None,
        Option("--out", "--report", metavar="FILE", help="The HTML report; by default a new file."),
    ] = None,
    samples: options.SampleCount = 128,
    level: options.Level = DEFAULT_LEVEL,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    column: options.ColumnRoles = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Report a model's accuracy and calibration, on pairs that it was not trained on.

    For time series it also reports jitter, lag and velocity error.

    Example: vlip evaluate --model mine.vlip --pairs test.npz --out report.html
    """
    from vlip.pipeline.workflows import evaluate as workflow
    from vlip.tools.reports.evaluation import format_lines, render_html

    model, pairs = _merge_positional_inputs(inputs, model, pairs)
    if out is None:
        stem = model.stem if model else sensor or "evaluation"
        out = find_unused_path(Path(f"{stem}-report.html"))
    title = str(model or sensor or "the shipped model")

    # With --json, stdout must hold only the JSON, so progress lines go to stderr.
    log_stream = sys.stderr if as_json else sys.stdout
    with (
        stage_output(
            out, ".html", command="evaluate", inputs=pairs, overwrite=overwrite
        ) as staging_path,
        redirect_stdout(log_stream),
        open_progress_bars() as progress,
    ):
        evaluation = workflow.evaluate(
            model,
            pairs,
            sensor=sensor,
            profile=profile,
            samples=samples,
            level=level,
            seed=seed,
            column=column,
            progress=progress,
        )
        with atomic_write(staging_path) as file:
            file.write(render_html(evaluation, title).encode())
    if as_json:
        print(json.dumps(evaluation.summary() | {"report": str(out)}))
    else:
        print_lines(*format_lines(evaluation), f"Wrote {out}")


def _merge_positional_inputs(
    inputs: list[Path] | None, model: Path | None, pairs: list[Path] | None
) -> tuple[Path | None, list[Path]]:
    """Return the model and the pair files, from the options and from `[MODEL] [PAIRS]...`."""
    inputs = inputs or []
    if model is None and inputs and detect_format(inputs[0]) is FileFormat.MODEL:
        model, *inputs = inputs
    return model, [*(pairs or []), *inputs]


def _print_training_summary(model: Model, *, is_noise_learned: bool) -> None:
    from vlip.models.training.methods import METHOD_DESCRIPTIONS
    from vlip.models.training.selection.representation import FRONT_END_DESCRIPTIONS

    metadata = model.training_metadata
    method = metadata["method"]
    print_lines(f"Method {method}: trained on {METHOD_DESCRIPTIONS[method]}")
    other_methods = [candidate for candidate in metadata["tried"] if candidate != method]
    if other_methods:
        validation_count = metadata["pairs"]["validation"]
        print_lines(f"It beat the method {other_methods[0]} on {validation_count} held-out pairs")
    if model.spec.front_end in FRONT_END_DESCRIPTIONS:
        print_lines(f"It reads {FRONT_END_DESCRIPTIONS[model.spec.front_end]}")
    for line in format_comparison(metadata.get("held_out_errors", {})):
        print_lines(line)
    if baselines := model.architecture["baselines"]:
        print_lines(f"The model blends the network with: {', '.join(baselines)}")
    if model.spec.task is Task.IMPUTATION:
        qualifier = " at most" if is_noise_learned else ""
        print_lines(f"Noise of {metadata['noise']:.3g}{qualifier}")


def _print_calibration_summary(model: Model, path: Path) -> None:
    pair_counts = model.training_metadata["pairs"]
    if model.spec.task is Task.IMPUTATION:
        detail = f" (values hidden in {pair_counts['calibration']} frames, with no truth)"
    elif pose_counts := model.training_metadata.get("poses"):
        detail = f" ({pose_counts['calibration']} poses, in {pair_counts['calibration']} pairs)"
    elif pair_counts:
        detail = f" ({pair_counts['calibration']} pairs)"
    else:
        detail = ""
    print_lines(f"Wrote {path}, calibrated on {model.calibration.calibrated_on}{detail}")
    if model.calibration.max_level < DEFAULT_LEVEL:
        max_level = math.floor(100 * model.calibration.max_level) / 100
        print_lines(f"So few independent pairs support only --level {max_level} or less")


def _compile_summary_kernel(model: Model) -> None:
    """Compile the kernel that sets a stream's latency. The model also works without it."""
    from vlip.pipeline.workflows.performance.compile import compile_model

    try:
        compile_model(model, summary_only=True)
    except (OSError, ValueError) as error:
        print_lines(f"Its streams will run without a fused kernel: {error}")
