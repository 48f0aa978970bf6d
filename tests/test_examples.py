"""The examples, the manual's code, the command line and the benchmark runner all run."""

import re

import numpy as np
import pytest
from PIL import Image
from support import ROOT, run_python

from parallel_device import ParallelDevice
from parallel_device._runner import self_check

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def example(name, *args, cwd):
    result = run_python(ROOT / "examples" / f"{name}.py", *args, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    (program := tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)))
    result = run_python(program, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


def test_the_command_line_checks_a_formula():
    result = run_python("-m", "parallel_device")
    assert re.search(r"(?s)Devices: cpu:0.*Fusion: compiled.*identical", result.stdout), result.stderr


def test_the_command_line_times_nothing_before_the_kernel_is_compiled(monkeypatch):
    dev, compiled = ParallelDevice(2), []

    def note_compiled(run):
        compiled.append(dev.stats()["kernels_compiled"] > 0)
        return 1.0

    monkeypatch.setattr(self_check, "default_device", lambda: dev)
    monkeypatch.setattr(self_check, "_milliseconds", note_compiled)
    assert self_check.check_install() == 0
    assert compiled == [True, True]


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("L", "png"), ("RGBA", "png"), ("I;16", "png")])
def test_quantize_colors(tmp_path, mode, suffix):
    noise = np.random.default_rng(0).integers(0, 256, (60, 80, 4), np.uint8)
    picture = (
        Image.fromarray(noise[..., 0] * np.uint16(257)) if mode == "I;16" else Image.fromarray(noise).convert(mode)
    )
    picture.save(tmp_path / f"in.{suffix}")
    assert "palettes agree" in example("quantize_colors", f"in.{suffix}", "--colors=5", "--devices=3", cwd=tmp_path)
    before, after = np.hsplit(np.asarray(Image.open(tmp_path / "quantized.png")), 2)
    assert len(np.unique(after[..., :3].reshape(-1, 3), axis=0)) == 5
    np.testing.assert_array_equal(after[..., 3:], before[..., 3:])


@pytest.mark.parametrize(
    ("name", "dtype", "low", "high"),
    [
        ("in.pgm", np.uint16, 0, 65535),
        ("in.tif", np.uint16, 0, 4095),
        ("in.tif", np.int32, -(2**31), 2**31 - 1),
        ("in.tif", np.float32, 0, 1),
    ],
)
def test_deep_greys_are_scaled_by_their_range(tmp_path, name, dtype, low, high):
    ramp, expected = np.linspace(low, high, 256).astype(dtype), np.arange(256)
    if dtype is np.float32:
        ramp[1:4], expected[1:4] = (np.nan, -np.inf, np.inf), (0, 0, 255)
    Image.fromarray(ramp.reshape(16, 16)).save(tmp_path / name)
    example("quantize_colors", name, "--devices=2", cwd=tmp_path)
    before, after = np.hsplit(np.asarray(Image.open(tmp_path / "quantized.png"))[..., 0], 2)
    np.testing.assert_array_equal(before.ravel(), expected)
    np.testing.assert_allclose(after.ravel(), expected, atol=20)


@pytest.mark.parametrize("name", ["missing.png", "text.png"])
def test_an_unreadable_picture_gets_one_line(tmp_path, name):
    (tmp_path / "text.png").write_text("not a picture")
    result = run_python(ROOT / "examples/quantize_colors.py", name, cwd=tmp_path)
    assert result.returncode == 1
    assert re.fullmatch(rf"Cannot read {name}: .*\n", result.stderr)


def test_monte_carlo_is_reproducible_and_near_the_exact_price(tmp_path):
    first, second = (example("monte_carlo", "--paths=5e6", "--devices=2", cwd=tmp_path).splitlines() for _ in range(2))
    price, error, exact = map(float, re.findall(r"\d+\.\d+", first[0]))
    assert first[0] == second[0]
    assert abs(price - exact) < 4 * error


@pytest.mark.parametrize("devices", [1, 3, 30])
def test_heat_is_identical_to_serial_numpy(tmp_path, devices):
    output = example("heat", "--size=24", f"--devices={devices}", cwd=tmp_path)
    assert re.search(r"(?s)Converged.*identical", output)
    assert Image.open(tmp_path / "heat.png").width > 100


def test_waves_gives_what_it_gives_with_numpys_import(tmp_path):
    source = (ROOT / "examples/waves.py").read_text()
    (plain := tmp_path / "plain.py").write_text(source.replace("parallel_device.numpy", "numpy"))
    flags = "--size=300", "--steps=20"
    assert example("waves", *flags, cwd=tmp_path) == run_python(plain, *flags, cwd=tmp_path).stdout


def test_the_everyday_benchmark_reports_ratios():
    result = run_python("-m", "benchmarks.everyday", "small_grid", "--first-run", cwd=ROOT)
    assert re.search(r"(?s)small_grid .*\dx.*Geometric mean", result.stdout), result.stderr


def test_pca_memory_does_not_grow_with_the_file(tmp_path):
    small, large = (example("pca_stream", f"--rows={rows}", "--devices=2", cwd=tmp_path) for rows in (10**5, 10**6))
    peaks = [float(re.search(r"memory: ([\d.]+)", output)[1]) for output in (small, large)]
    assert peaks[1] < peaks[0] + 30  # Timing decides whether a few more batches are alive; the file grew by 115 MB.
    found = [float(each) for each in re.search(r"components: (.*)", large)[1].split()]
    np.testing.assert_allclose(found, np.sqrt([82, 26, 10, 1, 1]), rtol=0.02)


def test_one_requests_failure_or_timeout_leaves_the_others_alone(tmp_path):
    outcomes = dict(line.split(": ", 1) for line in example("trio_service", cwd=tmp_path).splitlines())
    assert outcomes.pop("wrong length").startswith("failed")
    assert outcomes.pop("endless").startswith("timed out")
    assert [float(score) > 0 for score in outcomes.values()] == [True] * 6


def test_the_benchmark_runner_reports_a_ratio():
    result = run_python("-m", "benchmarks", "add", "--rounds=1", "--only", "NumPy", cwd=ROOT)
    assert re.search(r"(?s)parallel_device .*µs.*NumPy .*\dx", result.stdout), result.stderr


def test_cluster_pca(tmp_path):
    pytest.importorskip("distributed")
    example("cluster_pca", "table.npy", "--megabytes=12", "--workers=2", cwd=tmp_path)
    x = np.load(tmp_path / "table.npy")
    x = (x - x.mean(0)) / x.std(0)
    wanted = x @ np.linalg.eigh(x.T @ x)[1][:, :-4:-1]
    np.testing.assert_allclose(abs(np.load(tmp_path / "table-projected.npy")), abs(wanted), atol=1e-9)


@pytest.mark.parametrize(
    "page", [ROOT / "CHANGELOG.md", ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name
)
def test_the_links_of_a_page_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
