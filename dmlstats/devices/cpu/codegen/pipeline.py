"""Numba's compiler pipeline, without the work whose result no kernel uses.

By default, every function is simplified, vectorized and translated to machine code, and then again
inside each function that calls it. Here only a kernel is vectorized and translated, once.
"""

import gc
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# The prefixes of Numba's symbols.
_WRAPPER_PREFIX, _ENVIRONMENT_PREFIX = "_ZN7cpython", "_ZN08NumbaEnv"


class _Library(JITCodeLibrary):
    def _optimize_functions(self, ll_module: Any) -> None:
        for function in ll_module.functions:
            if not (function.is_declaration or function.name.startswith(_WRAPPER_PREFIX)):
                manager, builder = self._codegen._function_pass_manager()
                manager.run(function, builder)


class _KernelLibrary(_Library):
    """The code of a kernel. The wrapper that unboxes its arguments is not optimized."""

    def add_ir_module(self, ir_module: ir.Module) -> None:
        for function in ir_module.functions:
            if function.name.startswith(_WRAPPER_PREFIX):
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(ir_module)


class _SubroutineLibrary(_Library):
    """The IR of a subroutine, which kernels link."""

    def _optimize_final_module(self) -> None:
        """Inline, simplify, and prune reference counts, which would prevent vectorization."""
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        manager = builder.getModulePassManager()
        manager.add_refprune_pass()
        manager.run(self._final_module, builder)

    def _finalize_final_module(self) -> None:
        """Load only the variables to which Numba assigns the functions' environments."""
        engine = self._codegen._engine
        definitions = [
            str(variable)
            for variable in self._final_module.global_variables
            if variable.name.startswith(_ENVIRONMENT_PREFIX)
            and not engine.is_symbol_defined(variable.name)
        ]
        module = llvm.parse_assembly("\n".join(definitions))
        module.triple = self._final_module.triple
        engine.add_module(module)
        engine.finalize_object()
        self._finalized = True


class KernelCompiler(Compiler):
    _library_class: type[_Library] = _KernelLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self._library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().define_pipelines()

    def compile_extra(self, func: Any) -> Any:
        """Pause the cyclic garbage collector, which would take a tenth of the time."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(func)
        finally:
            if was_enabled:
                gc.enable()


class SubroutineCompiler(KernelCompiler):
    _library_class = _SubroutineLibrary
