/* Spans and gzip chunks of source files. files_twin.py says what each does. */
#include "kernel.h"

#include <unistd.h>

/* They come from the libdeflate that Python has loaded. */
static void *(*new_inflater)(void);
static void (*free_inflater)(void *inflater);
static int (*zlib_decompress)(void *inflater, const void *stored, size_t stored_nbytes, void *out,
                              size_t nbytes, size_t *unless_exact);

typedef struct {
    int64_t offset, nbytes;
} Span;

static const char *read_neighbours(int descriptor, const Span *spans, int64_t count,
                                   const Py_buffer *out, int64_t *done) {
    int64_t left = out->len;
    for (int64_t n = 0; n < count && left >= 0; n++)
        left = spans[n].nbytes < 0 ? -1 : left - spans[n].nbytes;
    if (left) return "the spans have another size";
    for (char *at = out->buf; *done < count;) {
        Span run = spans[*done];
        int64_t next = *done + 1;
        while (run.offset >= 0 && next < count && spans[next].offset >= 0 &&
               spans[next].offset - run.offset == run.nbytes)
            run.nbytes += spans[next++].nbytes;
        if (run.offset >= 0 && run.nbytes &&
            pread(descriptor, at, run.nbytes, run.offset) != run.nbytes)
            break;
        at += run.nbytes, *done = next;
    }
    return NULL;
}

PyObject *read_spans(PyObject *module, PyObject *args) {
    int descriptor;
    Integers spans;
    Py_buffer out;
    int64_t done = 0;
    const char *fault;
    if (!PyArg_ParseTuple(args, "iO&w*", &descriptor, integers, &spans, &out)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    fault = read_neighbours(descriptor, (const Span *)spans.at, spans.count / 2, &out, &done);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&spans.view), PyBuffer_Release(&out);
    return fault ? outcome(fault) : PyLong_FromLongLong(done);
}

static inline void interleave(char *restrict items, const char *restrict planes, int64_t count,
                              int64_t size) {
    for (int64_t n = 0; n < count; n++)
#pragma GCC unroll 8
        for (int64_t byte = 0; byte < size; byte++)
            items[n * size + byte] = planes[byte * count + n];
}

static void unshuffle(char *items, const char *planes, int64_t nbytes, int64_t size) {
    switch (size) { /* with a constant size, the inner loop is unrolled */
        case 2: interleave(items, planes, nbytes / 2, 2); break;
        case 4: interleave(items, planes, nbytes / 4, 4); break;
        case 8: interleave(items, planes, nbytes / 8, 8); break;
        default: interleave(items, planes, nbytes / size, size);
    }
}

typedef struct {
    Py_buffer *held; /* the chunks, unless they are at `spans` of the file */
    Integers spans, corners, shape;
    int descriptor, is_shuffled;
    Py_buffer out, is_sound;
} Inflation;

static const char *inflate_chunks(const Inflation *job) {
    const int64_t count = job->is_sound.len, rank = job->out.ndim, size = job->out.itemsize;
    if (!rank || rank > MOST_AXES || job->shape.count != rank ||
        job->corners.count != count * rank || (!job->held && job->spans.count != 2 * count))
        return "the chunks do not go with their corners";
    int64_t nbytes = size;
    for (int n = 0; n < rank; n++) {
        if (nbytes <= 0 || job->shape.at[n] <= 0 || job->shape.at[n] > INT64_MAX / 8 / nbytes)
            return "a chunk cannot have that shape";
        nbytes *= job->shape.at[n];
    }
    /* The spare part takes a chunk as it is stored, and later its unshuffled items. */
    const int64_t room = nbytes + nbytes / 8 + 64;
    char *values = malloc(nbytes + room), *spare = values ? values + nbytes : NULL;
    void *inflater = values ? new_inflater() : NULL;
    for (int64_t n = 0; inflater && n < count; n++) {
        Span span = job->held ? (Span){0, job->held[n].len} : ((const Span *)job->spans.at)[n];
        bool is_sound = job->held || (span.nbytes > 0 && span.nbytes <= room &&
                        pread(job->descriptor, spare, span.nbytes, span.offset) == span.nbytes);
        const char *stored = job->held ? job->held[n].buf : spare;
        if (is_sound)
            is_sound = !zlib_decompress(inflater, stored, span.nbytes, values, nbytes, NULL);
        ((char *)job->is_sound.buf)[n] = is_sound;
        if (!is_sound) continue;
        if (job->is_shuffled) unshuffle(spare, values, nbytes, size);
        const int64_t *corner = job->corners.at + n * rank;
        place_box(job->is_shuffled ? spare : values, job->shape.at, corner, &job->out);
    }
    free(values);
    if (!inflater) return NO_MEMORY;
    free_inflater(inflater);
    return NULL;
}

static bool take_stored(PyObject *stored, Inflation *job) {
    if (!zlib_decompress) return outcome("chunks need the library of bind_inflater()");
    if (!PyTuple_Check(stored)) return integers(stored, &job->spans);
    if (PyTuple_Size(stored) != job->is_sound.len)
        return outcome("the chunks do not go with their corners");
    if (!(job->held = calloc(job->is_sound.len + 1, sizeof *job->held))) return outcome(NO_MEMORY);
    for (Py_ssize_t n = 0; n < job->is_sound.len; n++)
        if (PyObject_GetBuffer(PyTuple_GetItem(stored, n), &job->held[n], PyBUF_SIMPLE) < 0)
            return false;
    return true;
}

PyObject *inflate_into(PyObject *module, PyObject *args) {
    PyObject *stored, *out;
    Inflation job = {0};
    const char *fault = NULL;
    if (!PyArg_ParseTuple(args, "OiO&O&pOw*", &stored, &job.descriptor, integers, &job.corners,
                          integers, &job.shape, &job.is_shuffled, &out, &job.is_sound))
        return NULL;
    if (take_stored(stored, &job) && !PyObject_GetBuffer(out, &job.out, PyBUF_STRIDED)) {
        Py_BEGIN_ALLOW_THREADS
        fault = inflate_chunks(&job);
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t n = 0; job.held && n < job.is_sound.len; n++) PyBuffer_Release(&job.held[n]);
    free(job.held);
    PyBuffer_Release(&job.spans.view), PyBuffer_Release(&job.corners.view);
    PyBuffer_Release(&job.shape.view), PyBuffer_Release(&job.out), PyBuffer_Release(&job.is_sound);
    return outcome(fault);
}

PyObject *bind_inflater(PyObject *module, PyObject *args) {
    unsigned long long makes, frees, inflates;
    if (!PyArg_ParseTuple(args, "KKK", &makes, &frees, &inflates)) return NULL;
    new_inflater = (void *)(uintptr_t)makes;
    free_inflater = (void *)(uintptr_t)frees;
    zlib_decompress = (void *)(uintptr_t)inflates;
    Py_RETURN_NONE;
}

/* What H5Dchunk_iter calls for each chunk. It adds a row to the table, or stops if that is full. */
static int note_chunk(const uint64_t *corner, unsigned mask, uint64_t offset, uint64_t nbytes,
                      int64_t *table) {
    const int64_t rank = table[0], room = table[1], number = table[2]++;
    if (number >= room) return 1;
    int64_t *row = table + 3 + number * (rank + 3);
    memcpy(row, corner, rank * sizeof *row);
    row[rank] = offset, row[rank + 1] = nbytes, row[rank + 2] = mask;
    return 0;
}

PyObject *chunk_noter(PyObject *module, PyObject *unused) { return PyLong_FromVoidPtr(note_chunk); }
