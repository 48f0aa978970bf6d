"""Programs for the compiler's tests, recorded from plain NumPy functions and run with no device."""

import operator

import numpy as np

from parallel_device._compiler.kernel import Kernel
from parallel_device._ir.program import Node, Program, follow, instruction_of, view_of
from parallel_device._ir.template import Operand, fill
from parallel_device._ops.callables import Cast


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array. Its views share `home`, which holds the register of the array's latest state."""

    def __init__(self, recorder, home, path=()):
        self.recorder, self.home, self.path = recorder, home, path

    def __array_ufunc__(self, ufunc, method, *args, out=(None,)):
        return self.recorder.call(ufunc, args, {}, out[0])

    def __array_function__(self, function, types, args, kwargs):
        return self.recorder.call(function, args, kwargs)

    def _view(self, function, *args):
        return Symbol(self.recorder, self.home, (*self.path, view_of(function, args, {})))

    def __getitem__(self, key):
        return self._view(operator.getitem, key)

    def __setitem__(self, key, value):
        self.recorder.call(Cast(np.dtype(float)), (value,), {}, self[key])

    def transpose(self, *axes):
        return self._view(np.transpose, axes or None)

    def astype(self, dtype):
        return self.recorder.call(Cast(np.dtype(dtype)), (self,), {})


class Recorder:
    def __init__(self, inputs):
        self.inputs, self.nodes = list(inputs), []

    def _operand(self, value):
        if isinstance(value, Symbol):
            return value.home[0], value.path
        self.inputs.append(value)
        return -len(self.inputs), ()

    def call(self, function, args, kwargs, out=None):
        operands = tuple(map(self._operand, args if out is None else (*args, out)))
        template, result = tuple(map(Operand, range(len(args)))), len(self.nodes)
        if out is None:
            self.nodes.append(Node(instruction_of(function, template, kwargs), operands, (result,)))
            return Symbol(self, [result])
        instruction = instruction_of(function, template, {"out": Operand(len(args))}, 0, (len(args),))
        self.nodes.append(Node(instruction, operands, (result,)))
        out.home[0] = result
        return out


def record(function, *inputs):
    """The program of a function that returns a list of whole arrays, its inputs, and the registers of that list."""
    recorder = Recorder(inputs)
    results = [symbol.home[0] for symbol in function(*[Symbol(recorder, [~k]) for k in range(len(inputs))])]
    return Program(tuple(recorder.nodes), len(recorder.inputs), frozenset(results)), recorder.inputs, results


def kernels_of(schedule):
    return [stage for stage in schedule if isinstance(stage, Kernel)]


def run_line(line, registers):
    """One NumPy call."""
    copies = {base: registers[base].copy("K") for base in line.bases}
    arrays = [follow(copies.get(register, registers[register]), path, 0) for register, path in line.operands]
    instruction = line.instruction
    result = instruction.function(*fill(instruction.args, arrays, 0), **fill(instruction.kwargs, arrays, 0))
    registers[line.results[0]] = copies[line.bases[0]] if copies else result
