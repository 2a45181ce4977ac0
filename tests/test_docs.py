"""The docs' code runs, with training cut short, and their links lead somewhere."""

import re
import runpy
import shlex
from functools import partial

import pytest

import pyro_gpode as pg
from pyro_gpode.cli import main
from tests.examples import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_links_to_files_that_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pg, "fit", partial(pg.fit, steps=3, progress=False))
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.S):
        if language == "python":
            exec(code, names)
        for command in re.findall(r"(?m)^pyro-gpode (?!grid)(.*)", code):  # a grid takes minutes
            shorter = ["--steps", "3", "--samples", "4"] if command.startswith("fit") else []
            assert main([*shlex.split(command), *shorter]) == 0
    for target in re.findall(r"\]\(([\w.]*[./][^)#]+)", text):
        assert (page.parent / target).exists()


def test_the_page_of_options_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs/options.py"))["page"]()
    assert page == (ROOT / "docs/options.md").read_text(encoding="utf-8")
