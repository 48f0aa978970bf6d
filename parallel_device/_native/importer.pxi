# The replacement for ``builtins.__import__``. One written in Python would show in every traceback and warning.

cdef extern from "Python.h":
    ctypedef void* PyCFunction
    ctypedef struct PyMethodDef:
        const char* ml_name
        PyCFunction ml_meth
        int ml_flags
    int METH_VARARGS, METH_KEYWORDS
    object PyCFunction_New(PyMethodDef* definition, object self)
    PyObject* raw_item "PyTuple_GetItem"(PyObject* items, Py_ssize_t position) noexcept
    PyObject* raw_call "PyObject_Call"(PyObject* function, PyObject* args, PyObject* kwargs) noexcept
    PyObject* raw_call_with "PyObject_CallFunctionObjArgs"(PyObject* function, ...) noexcept
    void raw_release "Py_DECREF"(PyObject* thing) noexcept


cdef PyObject* import_and_redirect(PyObject* functions, PyObject* args, PyObject* kwargs) noexcept:
    """It passes errors on by hand, since Cython would add itself to their tracebacks."""
    cdef PyObject* module = raw_call(raw_item(functions, 0), args, kwargs)
    if not module:
        return NULL
    cdef PyObject* result = raw_call_with(raw_item(functions, 1), module, args, NULL)
    raw_release(module)
    return result


cdef PyMethodDef IMPORT
IMPORT.ml_name, IMPORT.ml_flags = "__import__", METH_VARARGS | METH_KEYWORDS
IMPORT.ml_meth = <PyCFunction>import_and_redirect


def redirecting_import(original, redirect):
    """A function that gives ``redirect(original(*args, **kwargs), args)``."""
    return PyCFunction_New(&IMPORT, (original, redirect))
