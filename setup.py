"""Builds the CPU's compiled kernels. Without GCC, the package installs without them."""

import zlib
from pathlib import Path

from setuptools import Extension, setup

files = sorted(Path("erniekit/ops/cpu/csrc").glob("*.[ch]"))
# compiled.py looks for this name, so it does not load a build that is older than the sources.
checksum = zlib.crc32(b"".join(file.read_bytes() for file in files))
FLAGS = ["-O3", "-g0", "-fopenmp", "-fno-math-errno", "-fno-tree-loop-distribute-patterns"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
# Both are built, because a wheel or a shared disk may take them to another processor.
builds = [
    Extension(
        f"erniekit.ops.cpu._kernels_{name}_{checksum:08x}",
        sources=[str(file) for file in files if file.suffix == ".c"],
        extra_compile_args=[*FLAGS, *instructions],
        extra_link_args=["-lm", "-Wl,-Bsymbolic,--no-undefined"],
        py_limited_api=True,
        optional=True,
    )
    for name, instructions in {"avx2": AVX2, "avx512": AVX512}.items()
]
setup(ext_modules=builds, options={"bdist_wheel": {"py_limited_api": "cp310"}})
