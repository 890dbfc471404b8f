"""The function that Python calls: it reads the arguments, runs the code, and writes the result."""

from __future__ import annotations

import ast
from typing import Any

import llvmlite.binding as llvm

from ..cpu import jit
from . import cpython, prelude
from .emitter import RESULT, integer
from .functions import Body, Module
from .types import INT, Source, Value, annotated, source_of

#: The first memory of a call is the module's own, or on the stack while another call has that.
_OWN_WORDS, _STACK_WORDS = 1 << 16, 256


def module_ir(function: Any, name: str) -> str:
    """Optimized IR of the C function `name((function, *held), arguments)`.

    The C string `name_held` lists what it must be given as `held`.
    """
    module, source = Module(), source_of(function)
    inner = _Boundary(module, Source(ast.parse("lambda: 0", mode="eval").body, source.names))  # type: ignore[arg-type]
    types: Any = [annotated(x.annotation, source.names) for x in source.node.args.args]
    arguments = inner.read_fields("%arg0", types)
    inner.give_up_if(inner.truth(inner.c("PyErr_Occurred")))
    inner.give_back(inner.written(inner.call_function(function, *arguments)))

    outer = _Boundary(module, Source(source.node, {**source.names}))
    outer.run_or_interpret()
    held = " ".join(module.held)
    entry = f"""@{name}_held = constant [{len(held) + 1} x i8] c"{held}\\00"
    @memory = internal global [{_OWN_WORDS} x i64] zeroinitializer, align 64
    @taken = internal global i64 0
    define i64 @{name}(i64 %self, i64 %arguments) nounwind {{
        %stack = alloca i64, i64 {_STACK_WORDS}
        %was = atomicrmw xchg ptr @taken, i64 1 acquire
        %free = icmp eq i64 %was, 0
        %memory = select i1 %free, ptr @memory, ptr %stack
        %size = select i1 %free, i64 {8 * _OWN_WORDS}, i64 {8 * _STACK_WORDS}
        %context = ptrtoint ptr %memory to i64
        %pair = call {RESULT} @outer(i64 %context, i64 %self, i64 %arguments, i64 %size)
        %result = extractvalue {RESULT} %pair, 0
        br i1 %free, label %release, label %end
    release:
        store atomic i64 0, ptr @taken release, align 8
        br label %end
    end:
        ret i64 %result
    }}
    !0 = !{{!"branch_weights", i32 1, i32 1000}}"""
    texts = [inner.text("inner", 1), outer.text("outer", 3), *module.texts, entry]
    return _optimized("\n".join([*module.declarations, *texts]))


def _optimized(text: str) -> str:
    with jit.target_machine() as machine:
        code = llvm.parse_assembly(text, llvm.create_context())
        code.triple, code.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_always_inliner_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(code, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        return str(code)


class _Boundary(Body):
    def run_or_interpret(self) -> None:
        start = self.emit(f"add i64 %context, {8 * prelude.CONTEXT_WORDS}")
        end = self.emit("add i64 %context, %arg2")
        held = self.emit(f"add i64 %arg0, {8 * (cpython.TUPLE_ITEMS + 1)}")
        for i, word in enumerate((start, end, "0", "0", held, "0", "0")):
            self.write(self.at("%context", i), word)
        pair = self.emit(f"call {RESULT} @inner(i64 %context, i64 %arg1)")
        self.call_function(cpython.release_owned)
        for chain in (prelude.BLOCKS, prelude.LASTING_BLOCKS):
            self.call_function(prelude.free_blocks, integer(chain), integer(0))
        with self.when(self.emit(f"extractvalue {RESULT} {pair}, 1")):
            with self.when(self.truth(Value(self.read(self.at("%context", prelude.RAISED)), INT))):
                self.give_back("0")
            self.c("PyErr_Clear")
            function = self.read(self.at("%arg0", cpython.TUPLE_ITEMS))
            self.give_back(self.c("PyObject_CallObject", function, "%arg1").word)
        self.give_back(self.emit(f"extractvalue {RESULT} {pair}, 0"))
