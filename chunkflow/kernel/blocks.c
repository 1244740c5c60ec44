/* The loop over blocks: read each, check it, decode it and scatter it, while the CPU has it. */
#include "kernel.h"

#include <unistd.h>

#define CHECKSUM_NBYTES 4
#define BLOSC_HEADER_NBYTES 16

/* They come from libraries that Python has loaded, so there is nothing to link. */
static uint32_t (*crc32c)(uint32_t crc, const void *data, size_t nbytes);
static int (*blosc_decompress)(const void *stored, void *out, size_t nbytes, int threads);

typedef struct {
    Py_buffer memory;
    bool is_chunk; /* or else the memory has values, and the rest is unused */
    int descriptor, is_checksummed;
    long long offset, nbytes, checksum, decoded_nbytes;
} Block;

typedef struct {
    char *at;
    int64_t nbytes;
} Bytes;

static uint32_t little_endian(const char *at) {
    const uint8_t *bytes = (const uint8_t *)at;
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

static bool make_room(Bytes *buffer, int64_t nbytes) {
    if (nbytes <= buffer->nbytes) return true;
    free(buffer->at);
    buffer->nbytes = (buffer->at = malloc(nbytes)) ? nbytes : 0;
    return buffer->at;
}

static bool fetch(const Block *block, Bytes *buffer, Bytes *chunk) {
    if (!block->memory.obj) {
        if (!make_room(buffer, block->nbytes)) return false;
        *chunk = (Bytes){buffer->at, block->nbytes};
    }
    if (chunk->nbytes != block->nbytes || chunk->nbytes <= 0) return false;
    if (block->memory.readonly) return false;
    if (pread(block->descriptor, chunk->at, chunk->nbytes, block->offset) != chunk->nbytes)
        return false;
    if (!block->is_checksummed) return true;
    if ((chunk->nbytes -= CHECKSUM_NBYTES) < 0) return false;
    uint32_t checksum = little_endian(chunk->at + chunk->nbytes);
    bool is_listed = block->checksum < 0 || block->checksum == checksum;
    return is_listed && crc32c(0, chunk->at, chunk->nbytes) == checksum;
}

static bool decode(int64_t nbytes, Bytes *buffer, Bytes *chunk) {
    /* Blosc trusts its header, and would read past a short chunk. */
    if (chunk->nbytes < BLOSC_HEADER_NBYTES || little_endian(chunk->at + 4) != nbytes ||
        little_endian(chunk->at + 12) != chunk->nbytes || !make_room(buffer, nbytes) ||
        blosc_decompress(chunk->at, buffer->at, nbytes, 1) != nbytes)
        return false;
    *chunk = (Bytes){buffer->at, nbytes};
    return true;
}

static bool load(const Block *block, Bytes *stored, Bytes *decoded, Bytes *values) {
    *values = (Bytes){block->memory.buf, block->memory.len};
    bool is_in_file = block->is_chunk && block->descriptor >= 0;
    if (is_in_file ? !fetch(block, stored, values) : !block->memory.obj) return false;
    return !block->decoded_nbytes || decode(block->decoded_nbytes, decoded, values);
}

static const char *scatter_blocks(const Target *target, const Block *blocks, Py_ssize_t count,
                                  const Integers *runs, const Integers *rows,
                                  const Integers *places, Py_ssize_t *done) {
    Bytes stored = {0}, decoded = {0}, values;
    const Run *run = (const Run *)runs->at, *end = run + runs->count / 4;
    const char *fault = runs->count % 4 ? "a run has four numbers" : NULL;
    for (; *done < count && run < end && !fault; ++*done) {
        if (!load(&blocks[*done], &stored, &decoded, &values)) break;
        for (int64_t number = run->block; run < end && run->block == number && !fault; run++)
            fault = scatter_run(target, values.at, values.nbytes, run, rows, places);
    }
    if (!fault && (*done == count) != (run == end)) fault = "the blocks are not those of the runs";
    finish_streaming();
    free(stored.at), free(decoded.at);
    return fault;
}

static bool take_block(PyObject *object, int64_t row_nbytes, Block *block) {
    if ((block->is_chunk = PyTuple_Check(object))) {
        if (!crc32c) return outcome("chunks need the libraries of bind()");
        if (!PyArg_ParseTuple(object, "OLiLLpL", &object, &block->decoded_nbytes,
                              &block->descriptor, &block->offset, &block->nbytes,
                              &block->is_checksummed, &block->checksum))
            return false;
        return object == Py_None || !PyObject_GetBuffer(object, &block->memory, PyBUF_SIMPLE);
    }
    Py_buffer *view = &block->memory;
    if (PyObject_GetBuffer(object, view, PyBUF_ND) < 0) return false;
    if (view->ndim && (!view->shape[0] || view->len / view->shape[0] == row_nbytes)) return true;
    return outcome("a block has rows of another size than its target");
}

static bool take_pieces(PyObject *pieces, Py_buffer *views, Target *target) {
    int64_t room = 0;
    for (Py_ssize_t n = 0; n < target->piece_count; n++) {
        PyObject *piece = PyTuple_GetItem(pieces, n);
        if (PyObject_GetBuffer(piece, &views[n], PyBUF_WRITABLE | PyBUF_ND) < 0) return false;
        if (!views[n].ndim || !views[n].len || views[n].len != views[0].len)
            return outcome("the pieces of a target have one size, which is not 0");
        target->pieces[n] = views[n].buf;
        target->piece_rows = views[0].shape[0];
        target->row_nbytes = views[0].len / target->piece_rows;
        room += target->piece_rows;
    }
    bool is_near = target->shift > INT64_MIN / 2 && target->shift < INT64_MAX / 2;
    if (room && is_near && lies_within(0, target->limit, room)) return true;
    return outcome("a target has no room for its places");
}

PyObject *scatter(PyObject *module, PyObject *args) {
    PyObject *pieces, *items;
    long long shift, limit;
    Integers runs, rows, places;
    if (!PyArg_ParseTuple(args, "(O!LL)O!O&O&O&", &PyTuple_Type, &pieces, &shift, &limit,
                          &PyTuple_Type, &items, integers, &runs, integers_or_none, &rows,
                          integers_or_none, &places))
        return NULL;
    Py_ssize_t piece_count = PyTuple_Size(pieces), count = PyTuple_Size(items), done = 0;
    Target target = {calloc(piece_count + 1, sizeof(char *)), piece_count, 0, 0, shift, limit};
    Py_buffer *views = calloc(piece_count + 1, sizeof *views);
    Block *blocks = calloc(count + 1, sizeof *blocks);
    const char *fault = target.pieces && views && blocks ? NULL : NO_MEMORY;

    bool is_ready = !fault && take_pieces(pieces, views, &target);
    for (Py_ssize_t n = 0; is_ready && n < count; n++)
        is_ready = take_block(PyTuple_GetItem(items, n), target.row_nbytes, &blocks[n]);
    if (is_ready) {
        Py_BEGIN_ALLOW_THREADS
        fault = scatter_blocks(&target, blocks, count, &runs, &rows, &places, &done);
        Py_END_ALLOW_THREADS
    }

    for (Py_ssize_t n = 0; views && n < piece_count; n++) PyBuffer_Release(&views[n]);
    for (Py_ssize_t n = 0; blocks && n < count; n++) PyBuffer_Release(&blocks[n].memory);
    PyBuffer_Release(&runs.view), PyBuffer_Release(&rows.view), PyBuffer_Release(&places.view);
    free(target.pieces), free(views), free(blocks);
    return is_ready && !fault ? PyLong_FromSsize_t(done) : outcome(fault);
}

static const char NO_TILES[] = "the tiles do not go with the patches";

static const char *paste_blocks(const Py_buffer *out, const Integers *tile, int64_t nbytes,
                                const Block *blocks, Py_ssize_t count, const Integers *pairs,
                                Py_ssize_t *done) {
    Bytes stored = {0}, decoded = {0}, values;
    const int64_t width = tile->count + 2, *pair = pairs->at, *end = pair + pairs->count;
    const char *fault = pairs->count % width ? NO_TILES : NULL;
    Py_buffer patch = {.itemsize = out->itemsize, .ndim = out->ndim - 1, .shape = out->shape + 1,
                       .strides = out->strides + 1};
    for (; *done < count && pair < end && !fault; ++*done) {
        if (!load(&blocks[*done], &stored, &decoded, &values)) break;
        if (values.nbytes != nbytes) fault = NO_TILES;
        for (int64_t number = *pair; pair < end && *pair == number && !fault; pair += width) {
            if (!lies_within(pair[1], 1, out->shape[0])) fault = "a pair names no patch";
            if (fault || !out->len) continue;
            patch.buf = (char *)out->buf + pair[1] * out->strides[0];
            place_box(values.at, tile->at, pair + 2, &patch);
        }
    }
    if (!fault && (*done == count) != (pair == end)) fault = NO_TILES;
    free(stored.at), free(decoded.at);
    return fault;
}

/* Return 0 unless the tile can lie in the patches. */
static int64_t tile_nbytes(const Integers *tile, const Py_buffer *out) {
    int64_t nbytes = 0 < tile->count && tile->count == out->ndim - 1 ? out->itemsize : 0;
    for (int64_t n = 0; n < tile->count && nbytes; n++)
        nbytes = 0 < tile->at[n] && tile->at[n] < INT64_MAX / 8 / nbytes ? nbytes * tile->at[n] : 0;
    return nbytes;
}

PyObject *paste(PyObject *module, PyObject *args) {
    PyObject *patches, *items;
    Integers tile, pairs;
    Py_buffer out = {0};
    if (!PyArg_ParseTuple(args, "OO&O!O&", &patches, integers, &tile, &PyTuple_Type, &items,
                          integers, &pairs))
        return NULL;
    Py_ssize_t count = PyTuple_Size(items), done = 0;
    Block *blocks = calloc(count + 1, sizeof *blocks);
    const char *fault = blocks ? NULL : NO_MEMORY;

    bool is_ready = !fault && !PyObject_GetBuffer(patches, &out, PyBUF_STRIDED);
    const int64_t nbytes = is_ready ? tile_nbytes(&tile, &out) : 0;
    if (is_ready && !nbytes) is_ready = false, fault = NO_TILES;
    for (Py_ssize_t n = 0; is_ready && n < count; n++)
        is_ready = take_block(PyTuple_GetItem(items, n), nbytes, &blocks[n]);
    if (is_ready) {
        Py_BEGIN_ALLOW_THREADS
        fault = paste_blocks(&out, &tile, nbytes, blocks, count, &pairs, &done);
        Py_END_ALLOW_THREADS
    }

    for (Py_ssize_t n = 0; blocks && n < count; n++) PyBuffer_Release(&blocks[n].memory);
    PyBuffer_Release(&tile.view), PyBuffer_Release(&pairs.view), PyBuffer_Release(&out);
    free(blocks);
    return is_ready && !fault ? PyLong_FromSsize_t(done) : outcome(fault);
}

PyObject *bind_libraries(PyObject *module, PyObject *args) {
    unsigned long long checks, decodes;
    if (!PyArg_ParseTuple(args, "KK", &checks, &decodes)) return NULL;
    blosc_decompress = (void *)(uintptr_t)decodes;
    crc32c = (void *)(uintptr_t)checks;
    Py_RETURN_NONE;
}
