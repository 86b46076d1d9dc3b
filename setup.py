"""Builds the CPU's compiled kernels. Without GCC, the package installs without them."""

import zlib
from pathlib import Path

from setuptools import Extension, setup

files = sorted(Path("erniekit/ops/cpu/csrc").glob("*.[ch]"))
# compiled.py looks for this name, so it does not load a build that is older than the sources.
checksum = zlib.crc32(b"".join(file.read_bytes() for file in files))
kernels = Extension(
    f"erniekit.ops.cpu._kernels_{checksum:08x}",
    sources=[str(file) for file in files if file.suffix == ".c"],
    extra_compile_args=[
        "-O3",
        "-g0",
        "-mavx2",
        "-mfma",
        "-fopenmp",
        "-fno-math-errno",
        "-fno-tree-loop-distribute-patterns",
    ],
    extra_link_args=["-lm", "-Wl,-Bsymbolic,--no-undefined"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
