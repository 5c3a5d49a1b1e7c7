"""Light commands stay light. import-linter checks the order of the packages."""

import subprocess
import sys


def test_help_and_meters_import_no_torch():
    program = (
        "import sys, lpsearch.cli.main, lpsearch.search.analysis.recommendation;"
        "import lpsearch.pipelines.energy.target;"
        "print([name for name in ('torch', 'mlflow', 'optuna') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True).strip() == "[]"


def test_help_imports_neither_numpy_nor_nvml():
    program = "import sys, lpsearch.cli.main; print({'numpy', 'pynvml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True) == "set()\n"
