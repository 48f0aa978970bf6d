# The C functions that the core calls: those of `portable.h`, of CPython and of NumPy.

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.contextvars cimport PyContext_CopyCurrent, PyContext_Enter, PyContext_Exit
from cpython.exc cimport PyErr_Clear, PyErr_SetInterrupt
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_INCREF, Py_REFCNT
from cpython.slice cimport PySlice_AdjustIndices, PySlice_Unpack
from libc cimport errno
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memmove, memset, strcpy
from numpy cimport npy_intp

import operator
import sys
import weakref
from itertools import repeat
from types import CodeType

import numpy as np

if not getattr(sys, "_is_gil_enabled", lambda: True)():
    raise ImportError("parallel_device needs the GIL, which PYTHON_GIL=0 or -X gil=0 has turned off. Leave it unset.")
cnp.import_array()
cnp.import_ufunc()

cdef extern from "portable.h" nogil:
    int64_t atomic_read(int64_t* word)
    int64_t atomic_swap(int64_t* word, int64_t value)
    int64_t atomic_add(int64_t* word, int64_t value)
    int64_t atomic_or(int64_t* word, int64_t value)
    bint atomic_replace(int64_t* word, int64_t old, int64_t value)
    void relax_core()
    void yield_core()
    double seconds_now()
    int take_flags()
    int eager_depth, draw_depth

cdef extern from "<fenv.h>":
    const int FE_DIVBYZERO, FE_OVERFLOW, FE_UNDERFLOW, FE_INVALID

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    Py_ssize_t clipped_index "PyNumber_AsSsize_t"(object number, void* no_error) except? -1
    object PyMethod_New(object function, object instance)
    void PyObject_GC_Track(PyObject* thing)
    void PyObject_GC_UnTrack(PyObject* thing)
    PyFrameObject* PyEval_GetFrame()
    PyObject* PyEval_GetGlobals()
    int PyFrame_GetLasti(PyFrameObject* frame)
    object code_of "(PyObject *)PyFrame_GetCode"(PyFrameObject* frame)

cdef extern from *:
    """
    #define new_instance(kind, no_args) ((PyTypeObject *)(kind))->tp_new((PyTypeObject *)(kind), no_args, NULL)
    #define has_weak_references(object) (*(PyObject **)((char *)(object) + Py_TYPE(object)->tp_weaklistoffset) != NULL)
    """
    object new_instance(object kind, tuple no_args)
    bint has_weak_references(object thing)

ctypedef void (*InnerLoop)(char** arrays, const npy_intp* count, const npy_intp* steps, void* data) noexcept nogil

cdef extern from "casts.h" nogil:
    ctypedef void (*CastLoop)(const void* source, void* target, Py_ssize_t count) noexcept nogil
    const CastLoop CASTS[13][13]

cdef extern from "arithmetic.h" nogil:
    ctypedef struct Values:
        char* data
        npy_intp step, row_step

    ctypedef void (*RowLoop)(Values* first, Values* second, Values* out, npy_intp rows, npy_intp length) noexcept nogil
    ctypedef void (*ReduceLoop)(
        const void* source, void* target, npy_intp outer, npy_intp length, npy_intp width, npy_intp columns
    ) noexcept nogil
    const bint HAS_WIDE_LOOPS
    const RowLoop ROW_LOOPS[8][2]
    const ReduceLoop REDUCE_LOOPS[4][2]
    void count_true(const uint8_t* mask, npy_intp length, npy_intp* total)

cdef extern from "accumulator.h" nogil:
    ctypedef struct Place:
        char* data
        npy_intp mask, row_step

    ctypedef struct MicroOp:
        int opcode, has_scalar
        Place first, second, out

    enum:
        SUBTRACT, DIVIDE, FETCH, SUBTRACT_REVERSED, DIVIDE_REVERSED, BLOCK_BYTES

    ctypedef void (*Accumulator)(MicroOp* ops, int count, npy_intp row_bytes) noexcept nogil
    const Accumulator ACCUMULATORS[2]

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* context, size_t size) noexcept
        void* (*calloc)(void* context, size_t count, size_t size) noexcept
        void* (*realloc)(void* context, void* data, size_t size) noexcept
        void (*free)(void* context, void* data, size_t size) noexcept

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator

    PyObject* PyDataMem_DefaultHandler
    object PyDataMem_SetHandler(object handler)
    PyObject* PyDataType_METADATA(cnp.dtype dtype)
    PyObject* base_of "PyArray_BASE"(cnp.ndarray array)
    bint PyDataType_REFCHK(cnp.dtype dtype)
    int PyArray_Pack(cnp.dtype dtype, void* item, object value) except -1
    object PyArray_Scalar(void* item, cnp.dtype dtype, object base)
    object PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int ndim, npy_intp* shape, npy_intp* strides, void* data, int flags, void* unused
    )

cdef extern from "numpy/ufuncobject.h":
    int PyUFunc_GiveFloatingpointErrors(const char* name, int flags) except -1
