"""Turn emitted functions into machine code for a processor, and load it."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import binding, ir

from fedmoo_app.kernels.builder import INT32, Function, Module, call_intrinsic

# The default x86 control word, with the bits that read and write denormals as zero.
_FLUSHING_MXCSR = 0x1F80 | 0x8040


@contextmanager
def denormals_flushed(f: Function) -> Iterator[None]:
    """Many x86 processors are far slower on denormals. The thread's own mode is restored."""
    if not f.module.raw.triple.startswith("x86_64"):
        yield
        return
    with f.builder.goto_entry_block():
        saved, flushing = f.builder.alloca(INT32), f.builder.alloca(INT32)
    f.builder.store(INT32(_FLUSHING_MXCSR), flushing)
    call_intrinsic(f.builder, "x86.sse.stmxcsr", ir.VoidType(), [saved])
    call_intrinsic(f.builder, "x86.sse.ldmxcsr", ir.VoidType(), [flushing])
    yield
    call_intrinsic(f.builder, "x86.sse.ldmxcsr", ir.VoidType(), [saved])


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def has_wide_vectors(self) -> bool:
        return "+avx512f" in self.features.split(",")

    def new_module(self) -> Module:
        """AVX-512 has 32 registers of a whole vector; AVX2 and NEON have room for 8 vectors."""
        return Module(self.triple, 24 if self.has_wide_vectors else 6)

    def machine(self) -> binding.TargetMachine:
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=1, jit=True)

    def compiled(self, module: Module) -> bytes:
        """An object file."""
        machine = self.machine()
        module.raw.data_layout = str(machine.target_data)
        context = binding.create_context()
        with binding.parse_assembly(str(module.raw), context) as parsed:
            parsed.verify()
            # The emitters tile and unroll by themselves; LLVM's full pipeline would only cost time.
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            options = binding.create_pipeline_tuning_options()
            passes.run(parsed, binding.create_pass_builder(machine, options))
            return bytes(machine.emit_object(parsed))


@functools.cache
def this_processor() -> Processor:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def check_possible() -> None:
    """Raises where the system lets no process run code that it has made."""
    binding.check_jit_execution()


class MachineCode:
    """A loaded object file. Its functions are valid for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        check_possible()
        empty = binding.parse_assembly("")
        self._engine = binding.create_mcjit_compiler(empty, this_processor().machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def function(self, name: str, pointers: int) -> Callable[..., float]:
        """Wrap an emitted function; calling it releases the GIL."""
        signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, *[ctypes.c_void_p] * pointers)
        return signature(self._engine.get_function_address(name))
