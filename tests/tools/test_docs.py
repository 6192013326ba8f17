"""The manual's commands, Python snippets, generated references and links."""

import itertools
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from typer.main import get_command

from vlip.pipeline.supervisor import Settings, stream, stream_in_background
from vlip.tools.cli import app

ROOT = Path(__file__).parents[2]
PAGE_PATHS = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# These commands train, or wait for a person, a board or another program. Other tests run them.
NOT_RUNNABLE_PATTERN = re.compile(
    r"serial:|zmq:|lsl:|--keys|vlip (fit|align|keys|collect|pair|bridge|echo)"
    r"|vlip (bench|selftest|compile)|view(?!.*--out)|--events$"
)
EXAMPLE_FILE_NAMES = {
    "frames.npz",
    "mine.vlip",
    "rig.toml",
    "session.mcap",
    "test.npz",
    "today.npz",
}
INPUT_FILE_PATTERN = re.compile(r"[\w-]+\.(c3d|csv|mcap|npz|py|toml|vlip)")


def find_code_blocks(language):
    """Return the page name and the text of each fenced block in `language`."""
    blocks = []
    for path in PAGE_PATHS:
        texts = re.findall(rf"```{language}\n(.*?)```", path.read_text("utf-8"), re.DOTALL)
        blocks += [(path.name, text) for text in texts]
    return blocks


def find_anchors(page_path):
    """Return the anchor that GitHub gives each heading of a page."""
    headings = re.findall(r"^#+ (.*)", page_path.read_text("utf-8").lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def find_command_lines():
    """Return each distinct `vlip` command line in the manual, without its comment."""
    command_lines = set()
    for _, text in find_code_blocks("sh"):
        for line in text.splitlines():
            if line.startswith("vlip"):
                command_line = line.partition("  #")[0].strip()
                command_lines.add(command_line.replace("vlip-stream", "vlip stream"))
    return sorted(command_lines)


def is_runnable(command_line):
    """Return whether `command_line` ends by itself, and reads only `EXAMPLE_FILE_NAMES`."""
    if NOT_RUNNABLE_PATTERN.search(command_line):
        return False
    words = shlex.split(command_line)
    if words[1] == "convert":
        return words[2] in EXAMPLE_FILE_NAMES
    input_names = {
        word
        for previous_word, word in itertools.pairwise(words)
        if INPUT_FILE_PATTERN.fullmatch(word) and previous_word not in ("--out", "--record")
    }
    return input_names <= EXAMPLE_FILE_NAMES


COMMAND_LINES = find_command_lines()
PYTHON_SNIPPETS = [text for page, text in find_code_blocks("python") if page == "python.md"]


@pytest.fixture
def example_directory(tmp_path, monkeypatch, soli_recording_path):
    """Change to a directory that holds `EXAMPLE_FILE_NAMES`."""
    monkeypatch.chdir(tmp_path)
    for name in ("frames.npz", "test.npz", "today.npz"):
        shutil.copy(soli_recording_path, name)
    shutil.copy(ROOT / "models" / "shipped" / "soli.vlip", "mine.vlip")
    rig_texts = [text for page, text in find_code_blocks("toml") if page == "rigs.md"]
    Path("rig.toml").write_text(rig_texts[0])
    stream(Settings("soli", record="session.mcap", frames=9, speed=0, bind="tcp://127.0.0.1:*"))


def test_every_command_line_has_valid_syntax():
    commands = get_command(app).commands
    assert len(COMMAND_LINES) > len(commands)
    for command_line in COMMAND_LINES:
        _, name, *arguments = shlex.split(command_line)
        assert not commands[name].make_context(name, arguments).args, command_line


@pytest.mark.slow
@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("command_line", list(filter(is_runnable, COMMAND_LINES)))
def test_runnable_command_line_succeeds(command_line, run_command, find_free_endpoint):
    command_line = command_line.replace("tcp://127.0.0.1:5572", find_free_endpoint())
    command_line = command_line.replace("--wait-for-subscriber", "")
    _, name, *arguments = shlex.split(command_line)
    if name in ("stream", "replay"):
        arguments += ["--frames", 3, "--bind", find_free_endpoint()]
    run_command(name, *arguments)


@pytest.mark.slow
@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("snippet", PYTHON_SNIPPETS, ids=range(len(PYTHON_SNIPPETS)))
def test_python_snippet_runs(snippet):
    settings = Settings("soli", bind="tcp://127.0.0.1:*", seed=3)
    with stream_in_background(settings) as (_, endpoint):
        snippet = snippet.replace("tcp://127.0.0.1:5570", endpoint)
        snippet = snippet.replace("names=", "steps=30, names=")
        exec(snippet, {})


def test_generated_references_are_current():
    page_builders = runpy.run_path(ROOT / "docs" / "generate_reference.py")["PAGE_BUILDERS"]
    for page_name, build_page in page_builders.items():
        is_current = (ROOT / "docs" / page_name).read_text("utf-8") == build_page()
        assert is_current, f"docs/{page_name} differs from the code; run `make docs`"


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    page_names = [path.name for path in (ROOT / "docs").glob("*.md")]
    assert [name for name in page_names if f"](docs/{name})" not in readme] == []


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_every_link_resolves_to_a_file_and_a_heading(page_path):
    links = re.findall(r"]\(([^)#:]*)#?([^):]*)\)", page_path.read_text("utf-8"))
    for target, anchor in links:
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists(), target
        if anchor:
            assert anchor in find_anchors(target_path), f"{target}#{anchor}"
