"""Builds the two native libraries. They have a plain C interface, so PyTorch is not needed here.

A library that cannot be built leaves its reason in a `.build-log`, and the install goes on.
docs/install.md lists the environment variables.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from setuptools import Command, Distribution, setup
from setuptools.errors import CompileError

SOURCES = Path("csrc")
OBJECTS = Path("build/native")
PACKAGE = Path("ssg2_kernels/backends")

COMMON_FLAGS = ["-O3", "-std=c++17", f"-I{SOURCES}"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden"]

# Machine code also runs on later minor versions, and the driver compiles the PTX for later majors.
DEFAULT_CUDA_ARCHS = ["7.5", "8.0", "9.0"]
DEFAULT_ROCM_ARCHS = ["gfx90a", "gfx942"]
NAMED_CUDA_ARCHS = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


class Toolchain(NamedTuple):
    """The commands that compile one source and link the objects, less their file names."""

    suffix: str
    compile: list[str]
    link: list[str]


def run(command: Sequence[str | Path]) -> str:
    """A command's output. Raises CompileError, with its first errors, if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        errors = "\n".join((done.stderr + done.stdout).splitlines()[:40])
        raise CompileError(f"`{shlex.join(map(str, command))}` failed\n{errors}")
    return done.stdout


def output_or_nothing(*command: str) -> str:
    try:
        return run(command)
    except CompileError:
        return ""


def builds(command: Sequence[str], suffix: str, text: str = "") -> bool:
    """Whether `command` accepts a source that holds `text`."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"probe{suffix}")
        source.write_text(text)
        try:
            run([*command, source, "-o", source.with_suffix(".out")])
        except CompileError:
            return False
    return True


def words(variable: str) -> list[str]:
    return re.findall(r"[^\s,;]+", os.environ.get(variable, ""))


def find_program(name: str, root_variables: Sequence[str], usual_root: str) -> str | None:
    named = [f"{os.environ[root]}/bin" for root in root_variables if os.environ.get(root)]
    folders = [*named, *os.get_exec_path(), f"{usual_root}/bin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def cpu_toolchain() -> Toolchain:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    compiler = next((c for c in map(shlex.split, candidates) if shutil.which(c[0])), None)
    if compiler is None:
        raise CompileError(
            f"no C++ compiler was found (tried {', '.join(candidates)}); "
            "install one or set CXX, then install this package again"
        )
    command = [*compiler, *COMMON_FLAGS, *HOST_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    threaded = "#include <omp.h>\nint main() { return omp_get_max_threads(); }\n"
    if builds([*command, "-fopenmp"], ".cpp", threaded):
        command.append("-fopenmp")
    else:
        print(f"ssg2: {compiler[0]} has no OpenMP, so the CPU library will use one thread")
    return Toolchain(".cpp", command, [*command, "-shared"])


def gencode_flags(archs: Sequence[str]) -> list[str]:
    """nvcc's flags for entries of TORCH_CUDA_ARCH_LIST, such as 8.6, 9.0a, 9.0+PTX or Hopper."""
    flags = []
    for arch in [part for name in archs for part in NAMED_CUDA_ARCHS.get(name, name).split()]:
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", arch)
        if not match:
            raise CompileError(f"TORCH_CUDA_ARCH_LIST has {arch!r}; write it like 8.0 or 9.0+PTX")
        number = match[1] + match[2]
        kinds = ["sm", "compute"] if match[3] else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return list(dict.fromkeys(flags))


def cuda_archs(nvcc: str) -> list[str]:
    if asked := words("TORCH_CUDA_ARCH_LIST"):
        return asked
    known = run([nvcc, "--list-gpu-code"]).split()
    listing = output_or_nothing("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    present = sorted(set(re.findall(r"^\d+\.\d$", listing, re.MULTILINE)), key=float)

    def supported(archs: list[str]) -> list[str]:
        return [arch for arch in archs if f"sm_{arch.replace('.', '')}" in known]

    archs = supported(present) or supported(DEFAULT_CUDA_ARCHS)
    return [*archs[:-1], *[f"{newest}+PTX" for newest in archs[-1:]]]


def rocm_archs(hipcc: str) -> list[str]:
    if asked := words("PYTORCH_ROCM_ARCH"):
        return asked
    listing = output_or_nothing(str(Path(hipcc).with_name("rocm_agent_enumerator")))
    present = sorted(set(re.findall(r"gfx\w+", listing)) - {"gfx000"})  # That one is the CPU.
    probe = [hipcc, "-x", "hip", "-c"]
    known = (a for a in DEFAULT_ROCM_ARCHS if builds([*probe, f"--offload-arch={a}"], ".cu"))
    return present or list(known) or DEFAULT_ROCM_ARCHS


def gpu_toolchain() -> Toolchain:
    nvcc = find_program("nvcc", ["CUDA_HOME", "CUDA_PATH"], "/usr/local/cuda")
    hipcc = find_program("hipcc", ["ROCM_HOME", "ROCM_PATH"], "/opt/rocm")
    wants_rocm = bool(words("PYTORCH_ROCM_ARCH")) or Path("/dev/kfd").exists()
    if hipcc and (wants_rocm or not nvcc):
        command = [hipcc, *[f"--offload-arch={arch}" for arch in rocm_archs(hipcc)]]
        compile_flags = [*COMMON_FLAGS, *HOST_FLAGS, "-x", "hip"]
        return Toolchain(".cu", [*command, *compile_flags], [*command, "-shared"])
    if nvcc:
        command = [nvcc, *gencode_flags(cuda_archs(nvcc))]
        compile_flags = [*COMMON_FLAGS, f"-Xcompiler={','.join(HOST_FLAGS)}"]
        # A private runtime: its version and its symbols stay apart from PyTorch's.
        link_flags = ["-shared", "--cudart=static", "-Xlinker=--exclude-libs,ALL"]
        return Toolchain(".cu", [*command, *compile_flags], [*command, *link_flags])
    raise CompileError(
        "neither nvcc nor hipcc was found; put one on PATH, or set CUDA_HOME or ROCM_HOME, "
        "then install this package again"
    )


TOOLCHAINS = {"cpu": cpu_toolchain, "gpu": gpu_toolchain}


def make(name: str, command: Sequence[str | Path], inputs: Sequence[Path], folder: Path) -> Path:
    """The command's product, which is named after all that went into it and so made only once."""
    digest = hashlib.sha256(repr(list(map(str, command))).encode())
    digest.update(str(os.stat(shutil.which(command[0]) or command[0]).st_mtime).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    product = folder / f"{digest.hexdigest()[:16]}-{name}"
    if not product.exists():
        print(f"{shlex.join(map(str, command))}\n", end="", flush=True)  # Whole, among threads.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            run([*command, "-o", Path(scratch, name)])
            Path(scratch, name).replace(product)
        for older in set(folder.glob(f"{'?' * 16}-{name}")) - {product}:
            older.unlink(missing_ok=True)
    return product


def build_library(name: str, pool: ThreadPoolExecutor) -> Path:
    toolchain = TOOLCHAINS[name]()
    sources = sorted((SOURCES / name).glob(f"*{toolchain.suffix}"))
    if not sources:
        raise CompileError(f"{SOURCES / name} has no {toolchain.suffix} files")
    nearby = {*SOURCES.iterdir(), *(SOURCES / name).rglob("*")}
    headers = sorted(path for path in nearby - set(sources) if path.is_file())
    folder = OBJECTS / name
    folder.mkdir(parents=True, exist_ok=True)

    def compile_one(source: Path) -> Path:
        command: list[str | Path] = [*toolchain.compile, "-c", source]
        return make(f"{source.stem}.o", command, [source, *headers], folder)

    objects = list(pool.map(compile_one, sources))
    return make(f"libssg2_{name}.so", [*toolchain.link, *objects], [], folder)


def job_count() -> int:
    if os.environ.get("MAX_JOBS"):
        return int(os.environ["MAX_JOBS"])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class BuildLibraries(Command):
    description = "build the CPU and GPU libraries"
    user_options = [("inplace", "i", "put the libraries in the source tree")]  # noqa: RUF012
    boolean_options = ["inplace"]  # noqa: RUF012

    def initialize_options(self) -> None:
        self.inplace = self.editable_mode = False
        self.build_lib: Any = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib", "build_lib"))

    @property
    def folder(self) -> Path:
        return PACKAGE if self.inplace or self.editable_mode else self.build_lib / PACKAGE

    def run(self) -> None:
        required = words("SSG2_LIBRARIES")
        if not set(required) <= set(TOOLCHAINS):
            raise CompileError(f"SSG2_LIBRARIES may name cpu and gpu, not {', '.join(required)}")
        self.folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(job_count()) as pool, ThreadPoolExecutor() as libraries:
            built = {n: libraries.submit(build_library, n, pool) for n in required or TOOLCHAINS}
        for name in TOOLCHAINS:
            library = self.folder / f"libssg2_{name}.so"
            try:
                if name in built:
                    self.place(built[name].result(), library)
                elif self.folder != PACKAGE or not library.exists():
                    self.explain(library, f"SSG2_LIBRARIES named only {', '.join(required)}")
            except CompileError as error:
                if required:
                    raise
                self.explain(library, str(error))

    def place(self, product: Path, library: Path) -> None:
        # Writing over a library would crash the processes that have it loaded.
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            os.replace(shutil.copy(product, scratch), library)
        library.with_suffix(".build-log").unlink(missing_ok=True)
        print(f"ssg2: built {library}")

    def explain(self, library: Path, reason: str) -> None:
        library.unlink(missing_ok=True)
        library.with_suffix(".build-log").write_text(f"{reason}\n", encoding="utf-8")
        print(f"ssg2: {library.name} was not built: {reason}")

    def get_source_files(self) -> list[str]:
        return []  # MANIFEST.in lists them.

    def get_output_mapping(self) -> dict[str, str]:
        return {str(self.build_lib / path): str(path) for path in PACKAGE.glob("libssg2_*")}

    def get_outputs(self) -> list[str]:
        return [str(self.build_lib / PACKAGE / path.name) for path in self.folder.glob("libssg2_*")]


class NativeDistribution(Distribution):
    """Tied to a platform, but not to a version of Python."""

    def has_ext_modules(self) -> bool:
        return True

    def get_command_class(self, command: str) -> Any:
        base: Any = super().get_command_class(command)
        if command != "bdist_wheel":
            return base

        class bdist_wheel(base):
            def get_tag(self) -> tuple[str, str, str]:
                return "py3", "none", super().get_tag()[2]

        return bdist_wheel


if __name__ == "__main__":
    setup(distclass=NativeDistribution, cmdclass={"build_ext": BuildLibraries})
