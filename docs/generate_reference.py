"""Generate `commands.md` and `api.md` from the code. `make docs` runs this script."""

import ast
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import typer
from typer.cli import get_docs_for_click
from typer.main import get_command

from vlip.pipeline import api
from vlip.tools.cli import app

NOTICE = "`make docs` generates this page from the code. Do not edit it."
HELP_OPTION_LINE = "* `--help`: Show this message and exit.\n"
SIGNATURE_WIDTH = 100
# The public names outside `api`.
OTHER_NAMES = (
    "vlip.pipeline.supervisor.Settings",
    "vlip.pipeline.supervisor.stream",
    "vlip.pipeline.supervisor.replay",
    "vlip.pipeline.sockets.subscribe",
    "vlip.pipeline.keys.make_keys",
    "vlip.tools.viewer.showing.view",
    "vlip.tools.bridges.bridge",
    "vlip.tools.describe.describe_file",
    "vlip.tools.warp_plots.plot_alignment",
    "vlip.models.deep_gp.fit_deep_gp",
)
SECTION_PATTERN = re.compile(r"^(\w+):\n((?: {4}.*\n?)+)", re.MULTILINE)
LIST_SECTIONS = ("Args", "Attributes", "Raises")


def build_commands_page():
    """Return the Markdown that Typer generates for every command."""
    group = get_command(app)
    for command in group.commands.values():
        command.short_help = command.help.splitlines()[0]  # Typer would truncate it
    text = get_docs_for_click(obj=group, ctx=typer.Context(group), name="vlip", title="Commands")
    text = text.replace(f"**Options**:\n\n{HELP_OPTION_LINE}\n", "").replace(HELP_OPTION_LINE, "")
    title, body = text.split("\n\n", 1)
    return (
        f"{title}\n\n{NOTICE} Each command prints the same text with `--help`.\n\n{body.strip()}\n"
    )


def format_section(match):
    """Convert one indented section of a Google-style docstring to Markdown."""
    title = match[1]
    body = textwrap.dedent(match[2])
    if title in LIST_SECTIONS:
        body = re.sub(r"^(\S+):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
    return f"**{title}**\n\n{inspect.cleandoc(body)}\n"


def format_signature(name, function):
    """Return a code block with the parameters and defaults of `function`, as in its source."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(definition.args))
    signature = f"{name}({parameters})"
    if definition.returns and definition.name != "__init__":
        signature += f" -> {ast.unparse(definition.returns)}"
    return f"```python\n{textwrap.fill(signature, SIGNATURE_WIDTH, subsequent_indent='    ')}\n```"


def iter_entry_blocks(name, value, heading_prefix="##"):
    """Yield the Markdown blocks for a function, a property, or a class and its public members."""
    yield f"{heading_prefix} `{name}`"
    function = value.__init__ if inspect.isclass(value) else value
    is_function = inspect.isfunction(function) or inspect.ismethod(function)
    # A dataclass's constructor has no source file, and its docstring lists the fields.
    if is_function and Path(inspect.getfile(function)).exists():
        yield format_signature(name.rpartition(".")[2], function)
    yield SECTION_PATTERN.sub(format_section, inspect.getdoc(value)).strip()
    if inspect.isclass(value):
        for member_name, member in vars(value).items():
            is_method = inspect.isroutine(member) or isinstance(member, property)
            if is_method and not member_name.startswith("_"):
                yield from iter_entry_blocks(
                    f"{value.__name__}.{member_name}", getattr(value, member_name), "###"
                )


def build_api_page():
    """Return the Markdown for every public function and class."""
    blocks = [
        "# Python API",
        f"{NOTICE} [Python](python.md) has examples.",
        "Import `api` with `from vlip.pipeline import api`.",
    ]
    for name in api.__all__:
        blocks += iter_entry_blocks(f"api.{name}", getattr(api, name))
    for name in OTHER_NAMES:
        blocks += iter_entry_blocks(name, pkgutil.resolve_name(name))
    return "\n\n".join(blocks) + "\n"


PAGE_BUILDERS = {"commands.md": build_commands_page, "api.md": build_api_page}

if __name__ == "__main__":
    for page_name, build_page in PAGE_BUILDERS.items():
        Path(__file__).with_name(page_name).write_text(build_page(), "utf-8", newline="\n")
