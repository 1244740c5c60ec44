/* Items of any length, which lie in heaps of bytes and are known by their spans. */
#include "kernel.h"

#define LENGTH_NBYTES 4

typedef struct {
    int64_t heap, start, nbytes;
} Span;

static const char *find(const uint8_t *heap, int64_t nbytes, Span *spans, int64_t count) {
    int64_t at = 0;
    for (int64_t n = -1; n < count; n++) { /* the first length is that of the list */
        if (!lies_within(at, LENGTH_NBYTES, nbytes)) return "it ends within its items";
        int64_t length = heap[at] | heap[at + 1] << 8 | heap[at + 2] << 16;
        length |= (int64_t)heap[at + 3] << 24;
        at += LENGTH_NBYTES;
        if (n < 0 && length != count) return "it holds another number of items";
        if (n < 0) continue;
        if (!lies_within(at, length, nbytes)) return "it ends within its items";
        spans[n] = (Span){0, at, length};
        at += length;
    }
    return NULL;
}

PyObject *find_items(PyObject *module, PyObject *args) {
    Py_buffer heap;
    Integers spans;
    const char *fault;
    if (!PyArg_ParseTuple(args, "y*O&", &heap, writable_integers, &spans)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    fault = find(heap.buf, heap.len, (Span *)spans.at, spans.count / 3);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&heap), PyBuffer_Release(&spans.view);
    return outcome(fault);
}

static const char *join(const Py_buffer *heaps, int64_t heap_count, const Span *spans,
                        int64_t count, const Py_buffer *out) {
    int64_t at = 0;
    for (int64_t n = 0; n < count; n++) {
        Span span = spans[n];
        if (!lies_within(span.heap, 1, heap_count) ||
            !lies_within(span.start, span.nbytes, heaps[span.heap].len))
            return "an item lies outside its heap";
        PREFETCH((char *)heaps[span.heap].buf + span.start);
    }
    for (int64_t n = 0; n < count; at += spans[n++].nbytes) {
        Span span = spans[n];
        if (!lies_within(at, span.nbytes, out->len)) return "the items have another size";
        memcpy((char *)out->buf + at, (char *)heaps[span.heap].buf + span.start, span.nbytes);
    }
    return at == out->len ? NULL : "the items have another size";
}

PyObject *join_items(PyObject *module, PyObject *args) {
    PyObject *objects;
    Integers spans;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O!O&w*", &PyTuple_Type, &objects, integers, &spans, &out))
        return NULL;
    Py_ssize_t count = PyTuple_Size(objects), taken = 0;
    Py_buffer *heaps = calloc(count + 1, sizeof *heaps);
    const char *fault = heaps ? NULL : NO_MEMORY;
    while (heaps && taken < count &&
           !PyObject_GetBuffer(PyTuple_GetItem(objects, taken), &heaps[taken], PyBUF_SIMPLE))
        taken++;
    if (heaps && taken == count) {
        Py_BEGIN_ALLOW_THREADS
        fault = join(heaps, count, (Span *)spans.at, spans.count / 3, &out);
        Py_END_ALLOW_THREADS
    }
    while (taken) PyBuffer_Release(&heaps[--taken]);
    PyBuffer_Release(&spans.view), PyBuffer_Release(&out);
    free(heaps);
    return outcome(fault);
}
