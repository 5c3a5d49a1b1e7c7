"""`lpsearch doctor`: check the devices, the meters and the installation."""

import click

from ... import pipelines
from ...blocks.errors import InputError
from ...pipelines.energy import TargetSettings
from .. import options
from ..output import print_json, print_message


@click.command("doctor", epilog="Example: lpsearch doctor --target ssh://pi@pi5.local")
@options.device
@options.add_target_options
@options.as_json
def run_diagnostics(device: str | None, target: TargetSettings | None, as_json: bool) -> None:
    """List the devices and their meters, and train, export and run a tiny model as a self-test."""
    from ...search.self_test import run_search_steps

    report = pipelines.doctor(target, device, run_search_steps())
    if as_json:
        print_json(report)
    else:
        providers = ", ".join(report.providers)
        click.echo(f"torch {report.torch}, ONNX Runtime {report.onnxruntime} ({providers})\n")
        for check in report.training:
            name = f"{check.name} ({check.device})" if check.device else check.name
            click.echo(f"Train on {name}: {_describe_source(check.energy_source)}")
            if check.advice:
                click.echo(f"  {check.advice}")
        if info := report.target:
            setup = f"{info.device}, provider {info.provider}, threads {info.threads}"
            click.echo(f"Measure on {info.name} ({setup}): {_describe_source(info.energy_source)}")
            if report.target_advice not in ("", *(check.advice for check in report.training)):
                click.echo(f"  {report.target_advice}")
        click.echo(f"\nSelf-test steps passed: {', '.join(report.self_test.passed) or 'none'}")
    errors = [] if report.target else [report.target_advice]
    if failure := report.self_test.failure:
        if failure.traceback:
            print_message(failure.traceback)
        errors.append(f"The self-test failed at step '{failure.step}'. {failure.error}")
    if errors:
        raise InputError("\n".join(errors))


def _describe_source(source: str | None) -> str:
    if source is None:
        return "not usable"
    return "energy estimated from CPU time" if source == "estimate" else f"energy from {source}"
