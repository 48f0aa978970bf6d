"""Builds the compiled core. Everything else about the package is in pyproject.toml."""

import sys
from glob import glob

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

FOLDER = "parallel_device/_native"
# Many Pythons build extensions at -O2, where GCC would leave our loops scalar. NumPy's bits need no fused multiply-add.
# With jump tables, the accumulator machine takes twice as long on some processors.
OPTIONS = ["-g0", "-O3", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off", "-fno-jump-tables"]

core = Extension(
    "parallel_device._native.core",
    [f"{FOLDER}/core.pyx"],
    include_dirs=[FOLDER, numpy.get_include()],
    depends=glob(f"{FOLDER}/*.h"),
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION")],
    extra_compile_args=[] if sys.platform == "win32" else OPTIONS,
    libraries=[] if sys.platform == "win32" else ["m"],
)
setup(ext_modules=cythonize([core], build_dir="build"))
