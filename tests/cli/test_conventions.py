"""Behavior that all commands share."""

import os
import re
import shlex
import subprocess

import click
import pytest
from click.testing import CliRunner

from lpsearch.cli.main import main

from ..support.cli_process import COMMAND
from ..support.study_factory import StudyFactory


@pytest.mark.parametrize("name", main.commands)
def test_help_example_uses_only_the_flags_of_its_command(name):
    text = " ".join(CliRunner().invoke(main, [name, "--help"]).output.split())
    arguments = shlex.split(text.partition("Example: ")[2])
    flags = {flag for parameter in main.commands[name].params for flag in parameter.opts}
    assert arguments[:2] == ["lpsearch", name]
    assert {word for word in arguments if word.startswith("--")} <= flags


@pytest.mark.parametrize("name", main.commands)
def test_repeated_single_value_option_is_a_usage_error(name):
    for option in main.commands[name].params:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            flag = option.opts[0]
            result = CliRunner().invoke(main, [name, flag, "1", f"{flag}=2"])
            assert result.exit_code == 2
            assert f"{flag} takes one value, but was given 2 times" in result.stderr
    assert CliRunner().invoke(main, [name, "--help"]).exit_code == 0


def test_multiple_value_options_and_boolean_flags_may_repeat():
    arguments = "study --set a=1 --set b=2 --json --json --name --name --help"
    assert CliRunner().invoke(main, arguments).exit_code == 0


def test_unknown_command_gets_a_suggestion():
    assert "Did you mean 'study'" in CliRunner().invoke(main, ["stduy"]).output


def test_shell_completion_lists_flags():
    environment = {"_MAIN_COMPLETE": "bash_complete"}
    environment |= {"COMP_WORDS": "main study --max-e", "COMP_CWORD": "2"}
    assert CliRunner().invoke(main, env=environment).output.split() == ["plain,--max-energy"]


@pytest.mark.parametrize("environment", [{}, {"FORCE_COLOR": "1", "NO_COLOR": "1"}])
def test_output_has_no_color_in_a_pipe_or_with_no_color_set(tmp_path, environment):
    StudyFactory(tmp_path).add_random_trials(3)
    command = [*COMMAND, "front"]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | environment, stderr=subprocess.STDOUT, text=True
    )
    assert "mAP50-95" in output
    assert not re.search(r"\x1b\[[\d;]*[349]\d" if environment else r"\x1b", output)
