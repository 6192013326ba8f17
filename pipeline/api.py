"""The public functions and classes. `docs/python.md` has examples of their use."""

from vlip.models.deployment.model_file import Model
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.client.smoothing import Steady
from vlip.pipeline.client.subscriber import Subscriber
from vlip.pipeline.client.tracker import Tracker
from vlip.pipeline.workflows.align import align
from vlip.pipeline.workflows.calibrate import calibrate
from vlip.pipeline.workflows.convert import convert
from vlip.pipeline.workflows.evaluate import evaluate
from vlip.pipeline.workflows.exports.recordings import read_recording
from vlip.pipeline.workflows.fit import fit
from vlip.pipeline.workflows.guided.collect import collect
from vlip.pipeline.workflows.guided.orient import orient
from vlip.pipeline.workflows.infer import infer
from vlip.pipeline.workflows.interactive.log_prob import log_prob
from vlip.pipeline.workflows.interactive.plot_posterior import plot_posterior
from vlip.pipeline.workflows.pair import pair
from vlip.pipeline.workflows.performance.bench import bench
from vlip.pipeline.workflows.performance.compile import compile_model
from vlip.pipeline.workflows.performance.selftest import selftest
from vlip.pipeline.workflows.reconstruct import reconstruct
from vlip.pipeline.workflows.simulate import simulate

__all__ = [
    "Answer",
    "Model",
    "Steady",
    "Subscriber",
    "Tracker",
    "align",
    "bench",
    "calibrate",
    "collect",
    "compile_model",
    "convert",
    "evaluate",
    "fit",
    "infer",
    "log_prob",
    "orient",
    "pair",
    "plot_posterior",
    "read_recording",
    "reconstruct",
    "selftest",
    "simulate",
]
