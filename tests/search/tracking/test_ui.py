"""`lpsearch ui`, with a real server and browser."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urljoin, urlsplit

import psutil
import pytest
import requests
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from lpsearch.cli.main import main
from lpsearch.search import front

from ...support.mlflow_helpers import download_artifact, fetch_runs, is_listening, open_process
from ...support.process_helpers import TIMEOUT_SECONDS, has_exited, posix_only, wait_until
from ...support.study_factory import TARGET, StudyFactory

pytestmark = pytest.mark.slow

LPSEARCH = [sys.executable, "-c", "from lpsearch.cli.main import main; main()"]
# The first chart's points, from the plotting library that drew them.
GET_POINTS_SCRIPT = """() => document.querySelector('.js-plotly-plot')?.data
    ?.flatMap(trace => trace.x.map((x, index) => [x, trace.y[index]]))"""


@contextmanager
def run_ui_command(root, **environment):
    """Yield the process and the link that it prints."""
    with open_process(
        [*LPSEARCH, "ui", "--port", "0"],
        cwd=root,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell that runs the tests in the background sets SIGINT to be ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        yield command, command.stdout.readline().strip()


def assert_exits_with_children(command, signal_number, exit_code):
    children = command.children(recursive=True)
    command.send_signal(signal_number)
    assert command.wait(TIMEOUT_SECONDS) == exit_code
    wait_until(lambda: all(has_exited(child.pid) for child in children))


@contextmanager
def open_page(link, chromium_path):
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium_path, args=[offline])
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.route(re.compile(r"^(?!http://127\.0\.0\.1:)"), lambda route: route.abort())
        page.goto(link)
        yield page
        browser.close()


def read_plotted_points(page):
    """Follow the links from the start page to the saved view, and return its first chart."""
    page.get_by_role("link", name="Runs", exact=True).first.click()
    route = page.get_by_role("link", name="Compare the finished runs").get_attribute("href")
    page.goto(urljoin(page.url, route))
    page.wait_for_function(f"({GET_POINTS_SCRIPT})()?.length > 1")
    page.get_by_text(f"Synthetic. Estimated energy on {TARGET.device}").wait_for()
    page.get_by_text("Run Name").first.wait_for()
    return {tuple(point) for point in page.evaluate(GET_POINTS_SCRIPT)}


@posix_only
def test_link_opens_the_front_beside_the_report_and_leads_to_all_front_runs(
    chromium_path, long_study
):
    factory = long_study.factory  # with more finished trials than the 100 that the page loads
    (factory.storage.directory / "report.html").write_text("<h1>The report</h1>")
    with run_ui_command(factory.storage.root) as (command, link):
        assert any("has every run" in line for line in command.stderr)
        with open_page(link, chromium_path) as page:
            page.wait_for_function("[...document.images].some(i => i.naturalWidth == 1600)")
            assert not page.get_by_placeholder("Ask a question").count()
            page.get_by_text("report.html").click()
            page.frame_locator("iframe").get_by_text("The report").wait_for()
            plotted = read_plotted_points(page)
        assert_exits_with_children(command, signal.SIGKILL, -9)
    front_points = {result.point for result in front(root=factory.storage.root)}
    all_points = {result.point for result in front(root=factory.storage.root, everything=True)}
    assert len(front_points) > 10
    assert front_points < plotted < all_points


@posix_only
def test_command_opens_browser_binds_loopback_only_and_exits_on_sigint(factory, tmp_path):
    factory.add_random_trials(2)
    link_file, browser = tmp_path / "link_file", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > "{link_file}"\n')
    browser.chmod(0o755)
    with run_ui_command(factory.storage.root, BROWSER=str(browser)) as (command, link):
        wait_until(lambda: link_file.exists() and link_file.read_text().strip() == link)
        assert any("has every run" in line for line in command.stderr)
        address, processes = urlsplit(link), [command, *command.children()]
        weights = download_artifact(
            address.netloc, fetch_runs(factory.storage)["1"], "model.safetensors"
        )
        assert weights == "fp32 weights of 1"

        listeners = [
            c for process in processes for c in process.net_connections() if c.status == "LISTEN"
        ]
        assert [tuple(process.laddr) for process in listeners] == [("127.0.0.1", address.port)]
        api_url = f"http://{address.netloc}/api/2.0/mlflow/experiments/get?experiment_id=0"
        assert requests.get(api_url).ok
        assert requests.get(api_url, headers={"Host": "rebound.invalid"}).status_code == 403
        if sys.platform == "linux":
            assert not any(
                "libtorch" in m.path for process in processes for m in process.memory_maps()
            )

        assert_exits_with_children(command, signal.SIGINT, 130)
        assert not is_listening(address.port)


def run_failing_ui(directory, monkeypatch, *arguments):
    monkeypatch.chdir(directory)
    before = set(psutil.Process().children())
    result = CliRunner().invoke(main, ["ui", *arguments])
    assert (result.exit_code, result.stdout) == (2, "")
    assert set(psutil.Process().children()) <= before
    return result.stderr


def test_port_in_use_is_rejected(tmp_path, monkeypatch):
    StudyFactory(tmp_path).add_random_trials(1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        message = run_failing_ui(tmp_path, monkeypatch, "--port", port)
    assert port in message
    assert "--port" in message


def test_directory_without_study_is_rejected(tmp_path, monkeypatch):
    assert "There is no study" in run_failing_ui(tmp_path, monkeypatch)
    assert not list(tmp_path.iterdir())


def test_corrupt_database_is_reported_and_unchanged(tmp_path, monkeypatch):
    StudyFactory(tmp_path).add_random_trials(1)
    (tmp_path / "mlflow.db").write_text("not a database " * 100)
    assert str(tmp_path / "mlflow.db") in run_failing_ui(tmp_path, monkeypatch, "--port", "0")
    assert (tmp_path / "mlflow.db").read_text() == "not a database " * 100
