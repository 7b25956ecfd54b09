"""Turns generators into machine code, which is kept on disk."""

import hashlib
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock
from platformdirs import user_cache_path

from moiety.kernels.cpu.emitter import define
from moiety.kernels.cpu.isa import InstructionSet, host_architecture

Writers = Mapping[str, Callable[..., None]]

_SOURCES = (
    "cpu/*.py",
    "step/loops.py",
    "step/runtime.py",
    "step/crew.py",
    "attention/*.py",
    "rowwise.py",
    "norm.py",
    "rotary.py",
    "selection/loops.py",
    "encodings.py",
)
_engines: list[binding.ExecutionEngine] = []  # they own the code's memory


@cache
def source_hash() -> str:
    """Of all that generated code and the Numba loops may come from."""
    kernels = Path(__file__).parents[1]
    files = sorted(file for pattern in _SOURCES for file in kernels.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def load(isa: InstructionSet, description: object, writers: Writers) -> dict[str, int]:
    """The address of each function. `description` must differ wherever the writers' settings do."""
    identity = (source_hash(), llvmlite.__version__, _target(isa), description)
    folder = Path(os.environ.get("MOIETY_CACHE") or user_cache_path("moiety"))
    path = folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.kernel"
    with global_compiler_lock:  # LLVM's context is shared with Numba
        code = _read(path)
        if code is None:
            code = _machine(isa).emit_object(_optimised(isa, writers))
            _write(path, code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(isa))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return {name: engine.get_function_address(name) for name in writers}


def assembly(isa: InstructionSet, writers: Writers) -> str:
    """Works for sets that this processor lacks."""
    with global_compiler_lock:
        return str(_machine(isa).emit_assembly(_optimised(isa, writers)))


def _target(isa: InstructionSet) -> tuple[str, str]:
    native = isa.architecture == host_architecture()
    triple = binding.get_process_triple() if native else f"{isa.architecture}-unknown-linux-gnu"
    return triple, ",".join(f"+{feature}" for feature in isa.features)


def _machine(isa: InstructionSet) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple, features = _target(isa)
    return binding.Target.from_triple(triple).create_target_machine(features=features, opt=2, jit=True)


def _optimised(isa: InstructionSet, writers: Writers) -> binding.ModuleRef:
    source = ir.Module()
    source.triple = _target(isa)[0]
    for name, write in writers.items():
        define(source, name, write)
    module = binding.parse_assembly(str(source))
    module.verify()
    # The generators have unrolled and vectorised already, so a few cleaning passes are enough.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, binding.create_pass_builder(_machine(isa), binding.create_pipeline_tuning_options()))
    return module


def _read(path: Path) -> bytes | None:
    """Damaged machine code would crash the process, so a file starts with the digest of the rest."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    return None


def _write(path: Path, code: bytes) -> None:
    with suppress(OSError):  # without a cache, every start compiles
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        temporary.write_bytes(hashlib.sha256(code).digest() + code)
        temporary.replace(path)
