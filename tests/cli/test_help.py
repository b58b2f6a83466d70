import re
import shlex

import pytest

from harness.cli import parsers
from tools import commands_page


@pytest.mark.parametrize("name", parsers.HELP)
def test_help_ends_with_examples_that_the_command_accepts(name):
    parser = parsers.build()[1][name]
    examples = re.findall(rf"^  torchderby {name} (.*)$", parser.format_help().partition("\nexamples:\n")[2], re.M)
    assert len(examples) == len(parsers.HELP[name].examples) > 0
    for example in examples:
        parser.parse_intermixed_args(shlex.split(example))


def test_the_common_options_come_first():
    text = parsers.build()[1]["run"].format_help()
    parts = ["\ncommon options:", "\n  --backend", "\ndetectors:", "\n  --score", "\nclusters:"]
    assert sorted(parts, key=text.index) == parts


def test_the_reference_page_is_current():
    assert commands_page.PAGE.read_text() == commands_page.page(), "run 'python -m tools.commands_page', and commit it"
