/* Copying what a chunk has of a box. */
#include "kernel.h"

typedef struct {
    int64_t length, to_stride, from_stride;
} Axis;

/* A patch's lines are so short that a call for each would cost more than the copy. */
static inline void copy_line(char *to, const char *from, int64_t nbytes) {
#define BOTH_ENDS(size) \
    memcpy(to, from, size), memcpy(to + nbytes - size, from + nbytes - size, size)
    if (nbytes > 64 || nbytes < 2) memcpy(to, from, nbytes);
    else if (nbytes >= 32) BOTH_ENDS(32);
    else if (nbytes >= 16) BOTH_ENDS(16);
    else if (nbytes >= 8) BOTH_ENDS(8);
    else if (nbytes >= 4) BOTH_ENDS(4);
    else BOTH_ENDS(2);
}

static void copy_box(char *to, const char *from, const Axis *axes, int rank, int64_t nbytes) {
    const Axis axis = rank ? *axes : (Axis){1, 0, 0};
    for (int64_t n = 0; n < axis.length; n++, to += axis.to_stride, from += axis.from_stride) {
        if (rank > 1) copy_box(to, from, axes + 1, rank - 1, nbytes);
        else copy_line(to, from, nbytes);
    }
}

void place_box(const char *chunk, const int64_t *shape, const int64_t *corner,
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
