"""Op records, and the inference that reads them."""

import functools
import threading

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device._ir.metadata import dense_meta, spec_of
from parallel_device._ir.program import instruction_of
from parallel_device._ir.template import Operand
from parallel_device._ops import record
from parallel_device._ops.abstract_eval import infer
from parallel_device._ops.callables import Cast
from parallel_device._ops.record import Kind, Op, define, op_of


class Unhashable:
    __hash__ = None

    def __call__(self, array):
        return array


def test_one_record_makes_a_new_op_known_without_waiting(monkeypatch):
    monkeypatch.setattr(record, "_records", dict(record._records))
    release, ran = threading.Event(), threading.Event()

    def mirrored(array):
        if isinstance(array, pdev.ParallelTensor):
            return array.__array_function__(mirrored, (type(array),), (array,), {})
        ran.set()
        return np.concatenate([array, array[::-1]])

    def twice_as_long(function, args, kwargs):
        return [dense_meta((2 * args[0].shape[0],), args[0].dtype)]

    define(Op(infer=twice_as_long, arrays=1), mirrored)

    with pdev.ParallelDevice(2) as dev:
        x = dev.shard(np.arange(2**16 + 1))  # Too large to run on the caller's thread.
        dev.start(lambda: [] if release.wait(20) else None)
        try:
            y = mirrored(x)
            assert (y.shapes, y.dtype) == (((2**16 + 2,), (2**16,)), x.dtype)
            assert not ran.is_set()
        finally:
            release.set()
        for result, part in zip(dev.unpack(y), dev.unpack(x)):
            np.testing.assert_array_equal(result, mirrored(part))


@pytest.mark.parametrize(
    ("kind", "functions"),
    [
        (Kind.ELEMENTWISE, [np.add, np.exp, np.where, np.clip, Cast(np.dtype("f4")), np.frompyfunc(abs, 1, 1)]),
        (Kind.REDUCTION, [np.sum, np.median, np.nanargmax]),
        (Kind.PRODUCT, [np.matmul, np.dot, np.outer]),
        (Kind.VIEW, [np.reshape, np.transpose, np.split]),
        (Kind.WRITE, [np.copyto, np.add.at]),
        (Kind.OTHER, [np.divmod, np.add.reduce, np.add.reduceat, np.convolve, np.linalg._umath_linalg.det]),
        (Kind.UNKNOWN, [len, lambda x: x, functools.partial(np.add, 1), Unhashable()]),
    ],
)
def test_kinds(kind, functions):
    assert [op_of(function).kind for function in functions] == [kind] * len(functions)


def test_a_ufunc_with_several_outputs_says_so():
    assert all(op_of(each).has_several_results for each in (np.divmod, np.frexp, np.divmod.outer))
    assert not op_of(np.add.outer).has_several_results


def test_scalars_share_an_inference_only_if_they_act_alike():
    add = instruction_of(np.add, (Operand(0), Operand(1)), {})
    specs = [spec_of([dense_meta((3,), np.dtype("i1"))] * 2)]
    assert infer(add, specs, [100], 2) is infer(add, specs, [101], 2)
    assert [infer(add, specs, [each], 2)[0].dtype for each in (1, 1.0, np.int16(1))] == ["i1", "f8", "i2"]
    for value in (200, 201):
        with pytest.raises(OverflowError, match=str(value)):
            infer(add, specs, [value], 2)
