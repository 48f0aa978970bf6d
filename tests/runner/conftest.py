import subprocess
import sys
import textwrap

import pytest
from support import PATIENCE


@pytest.fixture
def write(tmp_path):
    def write_file(name, source):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))

    return write_file


@pytest.fixture
def python(tmp_path):
    def run(*args, **options):
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 4 * PATIENCE} | options
        return subprocess.run([sys.executable, *args], **options)

    return run


@pytest.fixture
def command(python):
    return lambda *args, **options: python("-m", "parallel_device", *args, **options)
