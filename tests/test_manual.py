"""Every example in the manual runs, every link leads somewhere, and the reference is true."""

import inspect
import re
import shlex
import types
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import feeds
from feeds.cli.app import app
from tests.reading import write_parts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = " ".join((ROOT / "docs" / "reference.md").read_text().split())
EXAMPLE = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def bucket(gcs, tmp_path_factory):
    """It stands for gs://bucket, with the click log that examples read."""
    folder, rng = tmp_path_factory.mktemp("clicks"), np.random.default_rng(0)
    columns = {name: [rng.integers(0, 2, 1500)] for name in ("age", "price", "site", "ad", "label")}
    write_parts(folder, 500, **columns)
    gcs.upload(folder, f"{(url := gcs.bucket())}/clicks")
    return url


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name == "trainers.md"))
        for page in PAGES
        if EXAMPLE.search(page.read_text())
    ],
    ids=lambda page: page.name,
)
def test_examples_run(page, bucket, gcs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in gcs.env.items():
        monkeypatch.setenv(name, value)
    script = types.ModuleType("__main__")
    for kind, code in EXAMPLE.findall(page.read_text()):
        if kind == "console":
            program, *arguments = shlex.split(code)
            result = CliRunner().invoke(app, arguments)
            assert (program, result.exit_code) == ("feeds", 0), result.output
        else:
            exec(compile(code.replace("gs://bucket", bucket), str(page), "exec"), script.__dict__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_no_example_escapes_being_run():
    assert [page.name for page in PAGES if "```py\n" in page.read_text()] == []


def call_text(name, function):
    signature = inspect.signature(function)
    # Ray adds a parameter to a class once any test in this process has made it an actor.
    own = [p for p in signature.parameters.values() if p.name not in ("self", "_ray_trace_ctx")]
    bare = [p.replace(annotation=p.empty) for p in own]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return name + text.replace("Ellipsis", "...")


def test_the_reference_has_every_public_call_as_it_is():
    public = [(n, getattr(m, n)) for m in (feeds, feeds.stages, feeds.train) for n in m.__all__]
    public += [m for kind in (feeds.Feed, feeds.Loader) for m in inspect.getmembers(kind)]
    for name, thing in public:
        if name.startswith("_") or inspect.ismodule(thing):
            continue
        is_bare = name in ("Feed", "Loader") or name.endswith(("Error", "Warning"))
        expected = call_text(name, thing) if callable(thing) and not is_bare else name
        assert f"`{expected}`" in REFERENCE
