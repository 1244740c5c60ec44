/* What the kernel's files share. twin.py says what each function does.
 *
 * A function takes its buffers under the GIL, and works without it. Offsets and sizes may come
 * from files, so each is checked before it is used.
 */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Later headers take None for immortal, which it is not when Python 3.11 loads what they built. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define LINE_NBYTES 64
#define MOST_AXES 64
/* From this size on, a row is streamed; and the processor sees by itself how it goes on. */
#define WIDE_NBYTES 256
/* Into the second cache, which can wait for more than twice as many lines as the first. */
#define PREFETCH(at) __builtin_prefetch(at, 0, 2)

/* A contiguous array of int64. For None, `at` is NULL. */
typedef struct {
    Py_buffer view;
    int64_t *at;
    int64_t count;
} Integers;

/* Converters for "O&". */
int integers(PyObject *object, void *out);
int integers_or_none(PyObject *object, void *out);
int writable_integers(PyObject *object, void *out);

/* Return None, or else raise a ValueError with the fault, or a MemoryError for NO_MEMORY. */
PyObject *outcome(const char *fault);
extern const char NO_MEMORY[];

/* Whether `size` items from `start` on lie among `count`. It cannot overflow. */
static inline bool lies_within(int64_t start, int64_t size, int64_t count) {
    return start >= 0 && size >= 0 && size <= count && start <= count - size;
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

/* Call it before another thread may look at what has been streamed. */
static inline void finish_streaming(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* The arrays that rows go to, as one line of places. */
typedef struct {
    char **pieces;
    int64_t piece_count, piece_rows, row_nbytes, shift, limit;
} Target;

/* As a row of `runs`. */
typedef struct {
    int64_t block, origin, start, stop;
} Run;

/* It streams wide rows, so the caller has to `finish_streaming`. */
const char *scatter_run(const Target *target, const char *block, int64_t nbytes, const Run *run,
                        const Integers *rows, const Integers *places);
/* Copy the part of a contiguous chunk that lies in `out`, where its first item is at `corner`. */
void place_box(const char *chunk, const int64_t *shape, const int64_t *corner,
               const Py_buffer *out);

PyObject *bind_libraries(PyObject *, PyObject *), *scatter(PyObject *, PyObject *);
PyObject *gather(PyObject *, PyObject *), *shuffle(PyObject *, PyObject *);
PyObject *find_items(PyObject *, PyObject *), *join_items(PyObject *, PyObject *);
PyObject *read_spans(PyObject *, PyObject *), *inflate_into(PyObject *, PyObject *);
PyObject *paste(PyObject *, PyObject *), *fill_in(PyObject *, PyObject *);
PyObject *bind_inflater(PyObject *, PyObject *), *chunk_noter(PyObject *, PyObject *);
