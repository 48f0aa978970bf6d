"""From a signature to object code, through LLVM IR. Only one thread at a time may use this module."""

import itertools
from collections.abc import Hashable

import llvmlite.binding as llvm
from llvmlite import ir

from ..launch.gil import give_way
from ..launch.native import Signature
from ..passes.reduction_loops import ReductionSignature
from .groups import group_module
from .loops import module_of
from .reductions import reduction_module


def _text_of(source: ir.Module) -> str:
    for function in source.functions:
        for instruction in itertools.chain.from_iterable(block.instructions for block in function.blocks):
            str(instruction)  # It remembers its text.
            give_way()
    return str(source)


def _register_bytes() -> int:
    features = llvm.get_host_cpu_features()
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


def source_of(signature: Hashable, triple: str) -> tuple[ir.Module, int]:
    """A module with the function ``kernel``, and the bytes of scratch that it needs."""
    if isinstance(signature, Signature):
        return module_of(signature, triple, _register_bytes())
    return reduction_module(signature, triple) if isinstance(signature, ReductionSignature) else group_module(triple), 0


def object_code_of(signature: Hashable, machine: llvm.TargetMachine) -> tuple[bytes, int]:
    """Object code and the bytes of its scratch. It has no fast-math or fused multiply-adds, to match NumPy exactly."""
    source, scratch_bytes = source_of(signature, machine.triple)
    source.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False
    with llvm.create_context() as context, llvm.parse_assembly(_text_of(source), context) as module:
        module.verify()
        with llvm.create_pass_builder(machine, tuning) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # The class inherits an empty `_dispose` ahead of this one, so closing it would free nothing.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()
        return machine.emit_object(module), scratch_bytes
