"""The functions of the API list their keywords, and agree with the commands' options."""

import inspect

import pytest

import vlip
from vlip.pipeline import api
from vlip.tools.commands import ground_truth, offline, training

COMMANDS = [
    training.fit,
    training.calibrate,
    training.evaluate,
    offline.infer,
    offline.simulate,
    offline.reconstruct,
    offline.align,
    ground_truth.pair,
]
COMMAND_ONLY_PARAMETERS = {"out", "overwrite", "plot", "as_json", "inputs", "extra_pairs"}

parametrize_commands = pytest.mark.parametrize(
    "command", COMMANDS, ids=lambda command: command.__name__
)


@pytest.mark.parametrize("api_name", api.__all__)
def test_every_api_name_lists_and_documents_every_parameter(api_name):
    function = getattr(api, api_name)
    for name, parameter in inspect.signature(function).parameters.items():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty, name
        assert f"\n    {name}: " in inspect.getdoc(function)


@parametrize_commands
def test_each_option_is_a_keyword_with_the_same_default(command):
    keywords = inspect.signature(getattr(api, command.__name__)).parameters
    for name, option in inspect.signature(command).parameters.items():
        if name not in COMMAND_ONLY_PARAMETERS:
            assert keywords[name].default in (option.default, inspect.Parameter.empty), name


def test_version_option_prints_the_package_version(run_command):
    assert run_command("--version") == f"vlip {vlip.__version__}\n"
