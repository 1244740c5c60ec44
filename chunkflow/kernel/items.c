/* Items of any length, which lie in heaps of bytes and are known by their spans. */
#include "kernel.h"

#define LENGTH_NBYTES 4
/* A dense row of up to this size is put together in the CPU's cache, and then streamed. */
#define CACHED_NBYTES (512 * 1024)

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

static inline __attribute__((always_inline)) bool spread(
    char *row, int64_t width, const char *data, const int32_t *indices, int64_t count, int size) {
    static const char zero[16];
    for (int64_t n = 0; n < count; n++) {
        if (!lies_within(indices[n], 1, width)) return false;
        char *to = row + (int64_t)indices[n] * size;
        if (memcmp(to, zero, size)) return false;
        memcpy(to, data + n * size, size);
    }
    return true;
}

static bool spread_rows(const Py_buffer *data, const Py_buffer *indices, const Integers *offsets,
                        const Py_buffer *out) {
    const int64_t size = out->itemsize, count = indices->len / 4;
    if (out->ndim != 2 || offsets->count != out->shape[0] + 1 || size > 16 ||
        data->len != count * size || (uintptr_t)indices->buf % 4)
        return false;
    const int64_t width = out->shape[1], nbytes = width * size;
    char *scratch = WIDE_NBYTES <= nbytes && nbytes <= CACHED_NBYTES ? malloc(nbytes) : NULL;
    bool is_done = true;
    for (int64_t n = 0; n < out->shape[0] && is_done; n++) {
        const int64_t start = offsets->at[n], stop = offsets->at[n + 1];
        is_done = 0 <= start && start <= stop && stop <= count;
        if (!is_done) break;
        char *to = (char *)out->buf + n * nbytes, *values = (char *)data->buf + start * size;
        char *row = memset(scratch ? scratch : to, 0, nbytes);
        const int32_t *places = (const int32_t *)indices->buf + start;
        is_done = size == 4   ? spread(row, width, values, places, stop - start, 4)
                  : size == 8 ? spread(row, width, values, places, stop - start, 8)
                              : spread(row, width, values, places, stop - start, size);
        if (scratch) stream(to, scratch, nbytes);
    }
    finish_streaming();
    free(scratch);
    return is_done;
}

PyObject *fill_in(PyObject *module, PyObject *args) {
    PyObject *dense;
    Py_buffer data, indices, out = {0};
    Integers offsets;
    bool is_done = false;
    if (!PyArg_ParseTuple(args, "y*y*O&O", &data, &indices, integers, &offsets, &dense))
        return NULL;
    if (!PyObject_GetBuffer(dense, &out, PyBUF_WRITABLE | PyBUF_ND)) {
        Py_BEGIN_ALLOW_THREADS
        is_done = spread_rows(&data, &indices, &offsets, &out);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data), PyBuffer_Release(&indices);
    PyBuffer_Release(&offsets.view), PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_done);
}
