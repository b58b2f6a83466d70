"""`harness` exports the names that docs/reference/python.md documents, with the members that the page lists."""

import dataclasses
import re

import pytest

import harness
from harness.core.paths import ROOT

PAGE = (ROOT / "docs" / "reference" / "python.md").read_text()


def test_the_page_and_the_package_have_the_same_names():
    headings = re.findall(r"^## (?!suites\.)(.+)$", PAGE, re.MULTILINE)
    documented = {name for heading in headings for name in re.split(", | and ", heading)}
    documented |= set(re.findall(r"\bharness\.(\w+)", PAGE))
    assert documented == set(harness.__all__)
    assert [getattr(harness, name).__name__ for name in harness.__all__] == harness.__all__


def test_the_page_sends_no_reader_to_a_private_module():
    assert not re.findall(r"harness/\S+|from harness\.\S+", PAGE)


@pytest.mark.parametrize("name", ["Backend", "Runnable", "Chained", "Deployment", "Reproduction"])
def test_the_table_of_a_class_lists_its_members(name):
    table = PAGE.partition(f"\n| `{name}` |")[2].partition("\n\n")[0]
    first_cells = [line.split("|")[1] for line in table.splitlines()[2:]]
    listed = {member for cell in first_cells for member in re.findall(r"`(\w+)", cell)}
    documented_class = getattr(harness, name)
    if dataclasses.is_dataclass(documented_class):
        members = {field.name for field in dataclasses.fields(documented_class)}
    else:
        members = {member for member in vars(documented_class) if member == "__call__" or not member.startswith("_")}
    assert listed == members
