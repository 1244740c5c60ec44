/* Copying rows to and from scattered places. */
#include "kernel.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* The addresses of so many rows are worked out and prefetched before any of them is copied. */
#define STRIP 32
#define LINE_NBYTES 64
/* Past this, the processor sees by itself that a row goes on. */
#define PREFETCHED_NBYTES 256
#define LEAST_STREAMED_NBYTES 256

static const char NO_SUCH_ROW[] = "a row lies outside its block";

static inline void prefetch(const char *row, int64_t nbytes) {
    nbytes = MIN(nbytes, PREFETCHED_NBYTES);
    for (int64_t offset = 0; offset < nbytes - 1; offset += LINE_NBYTES)
        __builtin_prefetch(row + offset);
    __builtin_prefetch(row + nbytes - 1);
}

/* Copy past the cache. A plain store first reads its line from memory, and is a third as fast. */
static inline void stream(char *to, const char *from, int64_t nbytes) {
#ifdef __SSE2__
    int64_t at = MIN(nbytes, (int64_t)(-(uintptr_t)to % LINE_NBYTES));
    memcpy(to, from, at);
    for (; at + LINE_NBYTES <= nbytes; at += LINE_NBYTES)
        for (int part = 0; part < LINE_NBYTES; part += sizeof(__m128i))
            _mm_stream_si128((void *)(to + at + part), _mm_loadu_si128((void *)(from + at + part)));
    to += at, from += at, nbytes -= at;
#endif
    memcpy(to, from, nbytes);
}

void finish_streaming(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static inline void copy_each(char **to, const char **from, int count, int64_t nbytes) {
    for (int n = 0; n < count; n++) memcpy(to[n], from[n], nbytes);
}

static void copy_rows(char **to, const char **from, int count, int64_t nbytes) {
    switch (nbytes) { /* with a constant size, a copy is one instruction and no call */
        case 1: copy_each(to, from, count, 1); break;
        case 2: copy_each(to, from, count, 2); break;
        case 4: copy_each(to, from, count, 4); break;
        case 8: copy_each(to, from, count, 8); break;
        default: copy_each(to, from, count, nbytes);
    }
}

static inline char *address(const Target *target, uint64_t place) {
    if (target->piece_count == 1) return target->pieces[0] + place * target->row_nbytes;
    /* Some processors take several times as long to divide 64 bits. */
    uint64_t rows = target->piece_rows;
    uint64_t piece = (place | rows) >> 32 ? place / rows : (uint32_t)place / (uint32_t)rows;
    return target->pieces[piece] + (place - piece * rows) * target->row_nbytes;
}

static void copy_in_order(const Target *target, const char *rows, int64_t first, int64_t count) {
    int64_t place = first < 0 ? 0 : first, stop = MIN(first + count, target->limit);
    while (place < stop) {
        int64_t length = MIN(stop - place, target->piece_rows - place % target->piece_rows);
        const char *from = rows + (place - first) * target->row_nbytes;
        stream(address(target, place), from, length * target->row_nbytes);
        place += length;
    }
}

const char *scatter_run(const Target *shared, const char *block, int64_t nbytes, const Run *run,
                        const Integers *rows, const Integers *places) {
    const Target target = *shared; /* a copy stays in registers */
    const int64_t start = run->start, stop = run->stop, size = target.row_nbytes;
    const uint64_t origin = run->origin, block_rows = nbytes / size;
    if (start < 0 || stop < start || stop > INT64_MAX / 2 || (rows->at && stop > rows->count) ||
        (places->at && stop > places->count))
        return "a run lies outside its rows or places";
    if (!rows->at && !lies_within(start - origin, stop - start, block_rows)) return NO_SUCH_ROW;
    if (!rows->at && !places->at) {
        copy_in_order(&target, block + (start - origin) * size, start + target.shift, stop - start);
        return NULL;
    }
    for (int64_t n = start; n < stop;) {
        char *to[STRIP];
        const char *from[STRIP];
        int count = 0;
        for (int64_t end = MIN(stop, n + STRIP); n < end; n++) {
            uint64_t row = (rows->at ? rows->at[n] : n) - origin;
            uint64_t place = (places->at ? places->at[n] : n) + (uint64_t)target.shift;
            if (row >= block_rows) return NO_SUCH_ROW;
            if (place >= (uint64_t)target.limit) continue;
            from[count] = block + row * size;
            char *at = to[count++] = address(&target, place);
            if (size < LEAST_STREAMED_NBYTES) prefetch(at, size);
            if (size >= LEAST_STREAMED_NBYTES && (uintptr_t)at % LINE_NBYTES) prefetch(at, 1);
            if (size >= LEAST_STREAMED_NBYTES && (uintptr_t)(at + size) % LINE_NBYTES) prefetch(at + size - 1, 1);
        }
        if (size < LEAST_STREAMED_NBYTES) copy_rows(to, from, count, size);
        else for (int row = 0; row < count; row++) stream(to[row], from[row], size);
    }
    return NULL;
}

static const char *gather_rows(const Py_buffer *source, int64_t stride, const Integers *rows,
                               const Py_buffer *out) {
    if (!out->len) return NULL;
    if (!rows->count) return NO_SUCH_ROW;
    const int64_t size = out->len / rows->count;
    if (out->len % rows->count || stride <= 0 || size > source->len) return NO_SUCH_ROW;
    const uint64_t last = (source->len - size) / stride;
    for (int64_t first = 0; first < rows->count; first += STRIP) {
        char *to[STRIP];
        const char *from[STRIP];
        int count = MIN(STRIP, rows->count - first);
        for (int n = 0; n < count; n++) {
            uint64_t row = rows->at[first + n];
            if (row > last) return NO_SUCH_ROW;
            to[n] = (char *)out->buf + (first + n) * size;
            prefetch(from[n] = (char *)source->buf + row * stride, size);
        }
        copy_rows(to, from, count, size);
    }
    return NULL;
}

PyObject *gather(PyObject *module, PyObject *args) {
    Py_buffer source, out;
    Py_ssize_t stride;
    Integers rows;
    const char *fault;
    if (!PyArg_ParseTuple(args, "y*nO&w*", &source, &stride, integers, &rows, &out)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    fault = gather_rows(&source, stride, &rows, &out);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&source), PyBuffer_Release(&rows.view), PyBuffer_Release(&out);
    return outcome(fault);
}
