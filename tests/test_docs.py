"""The manual's links, commands and API reference, checked against the code."""

import inspect
import re
import shlex
from annotationlib import Format
from pathlib import Path

import click
import pytest

from lpsearch import pipelines, search
from lpsearch.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = {"search": search, "pipelines": pipelines}
API_REFERENCE = (ROOT / "docs/api.md").read_text(encoding="utf-8").partition("## Functions")[2]


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_flags_shown(page):
    context = click.Context(main)
    for name, line in re.findall(r"(?m)(?:^|`)lpsearch (\w+)([^`#\n]*)", page.read_text("utf-8")):
        if flags := {word for word in shlex.split(line.replace("'", "")) if word.startswith("--")}:
            parameters = main.get_command(context, name).get_params(context)
            assert flags <= {flag for parameter in parameters for flag in parameter.opts}, line


def test_api_reference_has_the_parameters_in_order():
    calls = re.findall(r"`(search|pipelines)\.(\w+)\(([^)]*)\)`", API_REFERENCE)
    assert len(calls) > 20
    for package, name, text in calls:
        signature = inspect.signature(
            getattr(PACKAGES[package], name), annotation_format=Format.STRING
        )
        positional, _, keywords = (re.findall(r"\w+", part) for part in text.partition("*"))
        assert [*signature.parameters][: len(positional)] == positional, name
        assert set(keywords) <= signature.parameters.keys(), name


def test_api_reference_has_existing_fields():
    rows = re.findall(r"(?m)^\| `(search|pipelines)\.(\w+)` \|([^|]*)", API_REFERENCE)
    assert len(rows) > 15
    for package, name, text in rows:
        cls = getattr(PACKAGES[package], name)
        fields = {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}
        assert set(re.findall(r"\w+", text)) <= fields, name
