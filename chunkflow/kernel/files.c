/* Spans and gzip chunks of source files, and boxes of chunks. files_twin.py says what each does. */
#include "kernel.h"

#include <unistd.h>

#define MOST_AXES 64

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
    int64_t length, to_stride, from_stride;
} Axis;

static void copy_box(char *to, const char *from, const Axis *axes, int rank, int64_t nbytes) {
    const Axis axis = rank ? *axes : (Axis){1, 0, 0};
    for (int64_t n = 0; n < axis.length; n++) {
        char *place = to + n * axis.to_stride;
        if (rank > 1) copy_box(place, from + n * axis.from_stride, axes + 1, rank - 1, nbytes);
        else memcpy(place, from + n * axis.from_stride, nbytes);
    }
}

static void place(const char *chunk, const int64_t *shape, const int64_t *corner,
                  const Py_buffer *out) {
    Axis axes[MOST_AXES];
    char *to = out->buf;
    int rank = out->ndim;
    int64_t stride = out->itemsize, run = out->itemsize;
    for (int n = rank - 1; n >= 0; stride *= shape[n--]) {
        if (corner[n] <= -shape[n] || corner[n] >= out->shape[n]) return;
        int64_t skipped = corner[n] < 0 ? -corner[n] : 0, start = corner[n] + skipped;
        axes[n] = (Axis){MIN(shape[n] - skipped, out->shape[n] - start), out->strides[n], stride};
        to += start * out->strides[n], chunk += skipped * stride;
    }
    while (rank && axes[rank - 1].to_stride == run && axes[rank - 1].from_stride == run)
        run *= axes[--rank].length;
    copy_box(to, chunk, axes, rank, run);
}

static const char *paste_pairs(const Py_buffer *tiles, const Integers *pairs,
                               const Py_buffer *out) {
    const int rank = out->ndim - 1;
    if (rank < 1 || rank > MOST_AXES || tiles->ndim != out->ndim ||
        tiles->itemsize != out->itemsize || pairs->count % (rank + 2))
        return "the tiles do not go with the patches";
    int64_t shape[MOST_AXES];
    for (int n = 0; n < rank; n++) shape[n] = tiles->shape[n + 1];
    Py_buffer patch = {.itemsize = out->itemsize, .ndim = rank, .shape = out->shape + 1,
                       .strides = out->strides + 1};
    for (const int64_t *pair = pairs->at; pair < pairs->at + pairs->count; pair += rank + 2) {
        if (!lies_within(pair[0], 1, tiles->shape[0]) || !lies_within(pair[1], 1, out->shape[0]))
            return "a pair names no tile or no patch";
        patch.buf = (char *)out->buf + pair[1] * out->strides[0];
        const char *tile = (char *)tiles->buf + pair[0] * (tiles->len / tiles->shape[0]);
        if (tiles->len && out->len) place(tile, shape, pair + 2, &patch);
    }
    return NULL;
}

PyObject *paste(PyObject *module, PyObject *args) {
    PyObject *from, *to;
    Integers pairs;
    Py_buffer tiles = {0}, out = {0};
    const char *fault = NULL;
    if (!PyArg_ParseTuple(args, "OO&O", &from, integers, &pairs, &to)) return NULL;
    if (!PyObject_GetBuffer(from, &tiles, PyBUF_C_CONTIGUOUS) &&
        !PyObject_GetBuffer(to, &out, PyBUF_STRIDED)) {
        Py_BEGIN_ALLOW_THREADS
        fault = paste_pairs(&tiles, &pairs, &out);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&tiles), PyBuffer_Release(&pairs.view), PyBuffer_Release(&out);
    return outcome(fault);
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
        place(job->is_shuffled ? spare : values, job->shape.at, corner, &job->out);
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
