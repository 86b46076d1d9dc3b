"""Building the plug-in device, whose source is in sim/."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from erniekit.device import import_paddle


def build(folder):
    paddle = Path(import_paddle().__file__).parent
    compiler = ["g++", "-std=c++17", "-O1", "-fPIC", f"-I{paddle}/include"]
    compiler += [f"-I{paddle}/include/third_party", "-DPADDLE_WITH_CUSTOM_DEVICE"]

    def compiled(source):
        target = folder / f"{source.stem}.o"
        subprocess.run(
            [*compiler, "-DPADDLE_WITH_CUSTOM_KERNEL", "-c", source, "-o", target], check=True
        )
        return target

    with ThreadPoolExecutor(2) as threads:
        objects = list(threads.map(compiled, Path(__file__).parent.glob("sim/*.cc")))
    libraries = [
        paddle / name for name in ("libs/libphi_core.so", "libs/libcommon.so", "base/libpaddle.so")
    ]
    subprocess.run(["g++", "-shared", *objects, *libraries, "-o", folder / "libsim.so"], check=True)
