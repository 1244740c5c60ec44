/* The module, and how arguments and faults cross into it. */
#include "kernel.h"

const char NO_MEMORY[] = "no memory";

static int integers_with(int flags, PyObject *object, Integers *out) {
    if (!object) { /* a later argument was refused */
        PyBuffer_Release(&out->view);
        return 1;
    }
    if (PyObject_GetBuffer(object, &out->view, flags | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) < 0)
        return 0;
    const char *format = out->view.format;
    bool is_int64 = out->view.itemsize == 8 && (!strcmp(format, "l") || !strcmp(format, "q"));
    if (!is_int64 || (uintptr_t)out->view.buf % 8) {
        PyBuffer_Release(&out->view);
        PyErr_SetString(PyExc_TypeError, "it takes an aligned array of int64");
        return 0;
    }
    out->at = out->view.buf;
    out->count = out->view.len / 8;
    return Py_CLEANUP_SUPPORTED;
}

int integers(PyObject *object, void *out) { return integers_with(0, object, out); }

int writable_integers(PyObject *object, void *out) {
    return integers_with(PyBUF_WRITABLE, object, out);
}

int integers_or_none(PyObject *object, void *out) {
    if (object != Py_None) return integers(object, out);
    *(Integers *)out = (Integers){0};
    return 1;
}

PyObject *outcome(const char *fault) {
    if (PyErr_Occurred()) return NULL;
    if (fault == NO_MEMORY) return PyErr_NoMemory();
    if (fault) return PyErr_Format(PyExc_ValueError, "%s", fault);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"bind", bind_libraries, METH_VARARGS, NULL},
    {"bind_inflater", bind_inflater, METH_VARARGS, NULL},
    {"chunk_noter", chunk_noter, METH_NOARGS, NULL},
    {"fill_in", fill_in, METH_VARARGS, NULL},
    {"find_items", find_items, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"inflate", inflate_into, METH_VARARGS, NULL},
    {"join_items", join_items, METH_VARARGS, NULL},
    {"paste", paste, METH_VARARGS, NULL},
    {"read_spans", read_spans, METH_VARARGS, NULL},
    {"scatter", scatter, METH_VARARGS, NULL},
    {"shuffle", shuffle, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = functions};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&module); }
