"""Runs NumPy's own tests of its public behaviour, with the import swapped for the one import.

    python tests/numpys_own.py [NAME...]

Only tests that pass on NumPy count. It lists the others by their cause, and fails if too few pass.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import numpy

LEAST_SHARE = 0.985
FILES = {
    "_core": "indexing numeric shape_base function_base einsum",
    "lib": "function_base shape_base twodim_base index_tricks nanfunctions arraypad arraysetops histograms io",
    "fft": "pocketfft helper",
    "linalg": "linalg",
}
SWAPS = [
    (r"(?m)^(\s*)import numpy as ", r"\1import parallel_device.numpy as "),
    (r"(?m)^(\s*)import numpy$", r"\1import parallel_device.numpy as numpy"),
    (r"(?m)^(\s*)from (numpy(\.[a-z]\w*)*) import ", r"\1from parallel_device.\2 import "),
]
CAUSES = {
    "The type of an Array is not ndarray": r"type\(.*(ndarray|type\()|consistent_subclass",
    "An alias is another object than its Array": r"TestBroadcast",
    "NumPy's own code needs __array__ to give an ndarray": r"__array__ method not producing",
    "x.flat is not a flatiter": r"flat_index_on_flatiter",
    "Private functions, the C API and reference counts": r"test__|TestLerp|TestCApiAccess|TestLeaks",
}
"""For each cause of failure: a pattern that finds it in a test's name and report."""


def outcomes(folder, names, swaps):
    """The report of each test that fails, and `None` for each that passes."""
    folder.mkdir()
    for package, files in FILES.items():
        for name in files.split():
            text = (Path(numpy.__file__).parent / package / "tests" / f"test_{name}.py").read_text()
            for old, new in swaps:
                text = re.sub(old, new, text)
            if name in names or not names:
                (folder / f"test_{package.strip('_')}_{name}.py").write_text(text)
    options = ["-q", "--tb=short", "-m", "not slow", "--numprocesses=auto", "--timeout=120", "--junitxml=report.xml"]
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=folder, stdout=subprocess.DEVNULL, check=False)
    found = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        reports = [each.text or each.tag for each in case if each.tag in ("failure", "error", "skipped")]
        # Some tests are named after the address or the `repr` of a parameter.
        name = f"{case.get('classname')}.{case.get('name').partition('[')[0]}"
        found.setdefault(name, []).append((case.get("name"), reports[0] if reports else None))
    return found


def main(*names):
    with tempfile.TemporaryDirectory() as work:
        theirs, ours = outcomes(Path(work, "numpy"), names, []), outcomes(Path(work, "ours"), names, SWAPS)
    total, failures = 0, defaultdict(list)
    for name, cases in theirs.items():
        wanted = [report for _, report in cases].count(None)
        reports = [report for _, report in ours.get(name, []) if report is not None] or ["It was not collected."]
        missing = wanted - [report for _, report in ours.get(name, [])].count(None)
        total += wanted
        if missing > 0:
            causes = [cause for cause, pattern in CAUSES.items() if re.search(pattern, f"{name}\n{reports[-1]}")]
            failures[causes[0] if causes else "Unexplained"].append((name, missing, reports[-1]))
    for cause, found in failures.items():
        print(f"{cause}: {sum(count for _, count, _ in found)}")
        for name, count, report in found:
            print(f"    {name} ({count})", *[report] * (cause == "Unexplained"), sep="\n")
    passed = total - sum(count for found in failures.values() for _, count, _ in found)
    print(f"{passed} of {total} pass: {passed / total:.2%}")
    return passed < LEAST_SHARE * total


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
