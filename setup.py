"""Builds the C core and the sampler's passes. Everything else about the package is in pyproject.toml."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CORE = Path("engines/backends/core/csrc")


def in_parallel(compile_all: Callable[..., list[str]]) -> Callable[..., list[str]]:
    """Has a compiler work on several files at once: each instruction set's takes it tens of seconds."""

    def compile_each(sources: list[str], **options: Any) -> list[str]:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            objects = threads.map(lambda source: compile_all([source], **options), sources)
            return [path for paths in objects for path in paths]

    return compile_each


class BuildCore(build_ext):
    def build_extensions(self) -> None:
        if self.compiler.compiler_type != "msvc":  # which sets itself up in its first call
            self.compiler.compile = in_parallel(self.compiler.compile)
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        # Fusing a multiply and an add changes the result's bits, so only the source may ask for it.
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = ["/O2", "/std:c11", "/fp:precise"]
        else:
            ext.extra_compile_args = [
                "-O3",
                "-g0",
                "-std=gnu11",
                "-ffp-contract=off",
                "-fvisibility=hidden",
                "-pthread",
            ]
            ext.extra_link_args = ["-pthread", "-lm"]
        try:
            super().build_extension(ext)
        except Exception:
            if ext.optional:
                self.warn(
                    "The C kernels can't be built here. Ringlet will work, but on a CPU it will be slower."
                )
            raise


setup(
    ext_modules=[
        Extension(
            "engines.backends.core._kernels",
            sources=sorted(path.as_posix() for path in CORE.glob("*.c")),
            depends=sorted(path.as_posix() for path in CORE.glob("*.h")),
            py_limited_api=True,
            # With no compiler the install goes on, and the daemon says that it is on the slow path.
            optional=not os.environ.get("RINGLET_REQUIRE_CORE"),
        ),
        Extension(
            "cluster.ring.head._race",
            sources=["cluster/ring/head/_race.c"],
            py_limited_api=True,
            optional=not os.environ.get("RINGLET_REQUIRE_CORE"),
        ),
    ],
    cmdclass={"build_ext": BuildCore},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
