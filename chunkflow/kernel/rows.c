/* Copying rows to and from scattered places. */
#include "kernel.h"

#define AHEAD 32
#define INLINED static inline __attribute__((always_inline))

static const char NO_SUCH_ROW[] = "a row lies outside its block";

/* Copies that wait for their memory to arrive. */
typedef struct {
    char *to[AHEAD];
    const char *from[AHEAD];
    uint64_t count;
} Queue;

INLINED void expect(const char *row, int64_t nbytes) {
    for (int64_t offset = 0; offset < MIN(nbytes, WIDE_NBYTES) - 1; offset += LINE_NBYTES)
        PREFETCH(row + offset);
    PREFETCH(row + nbytes - 1);
}

INLINED void copy(Queue *queue, uint64_t n, int64_t nbytes, bool streams) {
    if (streams) stream(queue->to[n % AHEAD], queue->from[n % AHEAD], nbytes);
    else memcpy(queue->to[n % AHEAD], queue->from[n % AHEAD], nbytes);
}

INLINED void push(Queue *queue, char *to, const char *from, int64_t nbytes, bool streams) {
    if (queue->count >= AHEAD) copy(queue, queue->count, nbytes, streams);
    queue->to[queue->count % AHEAD] = to;
    queue->from[queue->count++ % AHEAD] = from;
}

INLINED void drain(Queue *queue, int64_t nbytes, bool streams) {
    for (uint64_t n = queue->count - MIN(queue->count, AHEAD); n < queue->count; n++)
        copy(queue, n, nbytes, streams);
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

INLINED const char *scatter_rows(const Target target, const char *block, uint64_t block_rows,
                                 const Run run, const int64_t *rows, const int64_t *places,
                                 int64_t size) {
    Queue queue;
    queue.count = 0;
    const bool streams = size >= WIDE_NBYTES;
    for (int64_t n = run.start; n < run.stop; n++) {
        uint64_t row = (rows ? rows[n] : n) - (uint64_t)run.origin;
        uint64_t place = (places ? places[n] : n) + (uint64_t)target.shift;
        if (row >= block_rows) return NO_SUCH_ROW;
        if (place >= (uint64_t)target.limit) continue;
        char *to = address(&target, place);
        if (!streams) expect(to, size);
        /* Only whole lines are streamed. */
        if (streams && (uintptr_t)to % LINE_NBYTES) PREFETCH(to);
        if (streams && (uintptr_t)(to + size) % LINE_NBYTES) PREFETCH(to + size - 1);
        push(&queue, to, block + row * size, size, streams);
    }
    drain(&queue, size, streams);
    return NULL;
}

const char *scatter_run(const Target *target, const char *block, int64_t nbytes, const Run *run,
                        const Integers *rows, const Integers *places) {
    const int64_t start = run->start, stop = run->stop, size = target->row_nbytes;
    const uint64_t origin = run->origin, block_rows = nbytes / size;
    if (start < 0 || stop < start || stop > INT64_MAX / 2 || (rows->at && stop > rows->count) ||
        (places->at && stop > places->count))
        return "a run lies outside its rows or places";
    if (!rows->at && !lies_within(start - origin, stop - start, block_rows)) return NO_SUCH_ROW;
    if (!rows->at && !places->at) {
        copy_in_order(target, block + (start - origin) * size, start + target->shift, stop - start);
        return NULL;
    }
    switch (size) { /* with a constant size, a copy is one instruction and no call */
        case 1: return scatter_rows(*target, block, block_rows, *run, rows->at, places->at, 1);
        case 4: return scatter_rows(*target, block, block_rows, *run, rows->at, places->at, 4);
        case 8: return scatter_rows(*target, block, block_rows, *run, rows->at, places->at, 8);
        default: return scatter_rows(*target, block, block_rows, *run, rows->at, places->at, size);
    }
}

static const char *gather_rows(const Py_buffer *source, int64_t stride, const Integers *rows,
                               const Py_buffer *out) {
    if (!out->len) return NULL;
    if (!rows->count) return NO_SUCH_ROW;
    const int64_t size = out->len / rows->count;
    if (out->len % rows->count || stride <= 0 || size > source->len) return NO_SUCH_ROW;
    const uint64_t last = (source->len - size) / stride;
    const bool streams = size >= WIDE_NBYTES;
    Queue queue;
    queue.count = 0;
    for (int64_t n = 0; n < rows->count; n++) {
        if ((uint64_t)rows->at[n] > last) return NO_SUCH_ROW;
        const char *from = (char *)source->buf + rows->at[n] * stride;
        expect(from, size);
        push(&queue, (char *)out->buf + n * size, from, size, streams);
    }
    drain(&queue, size, streams);
    finish_streaming();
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
