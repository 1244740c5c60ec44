/* Ordering numbers by random keys. The keys are uniform, so their top bits nearly sort them. */
#include "kernel.h"

/* A bucket has up to about 2,000 keys, and is sorted within the CPU's first cache. */
#define BUCKET_BITS 11
#define BIN_BITS 12
#define BINS (1 << BIN_BITS)

/* The start of NumPy's bitgen_t, which is part of its C API. */
typedef struct {
    void *state;
    uint64_t (*next)(void *state);
} Draws;

static void sort_bucket(uint64_t *keys, uint32_t count, int shift, uint64_t *binned) {
    uint32_t ends[BINS] = {0};
    for (uint32_t n = 0; n < count; n++) ends[keys[n] >> shift & (BINS - 1)]++;
    for (uint32_t bin = 0, total = 0; bin < BINS; bin++) ends[bin] = (total += ends[bin]);
    for (uint32_t n = 0; n < count; n++) binned[--ends[keys[n] >> shift & (BINS - 1)]] = keys[n];
    /* An insertion sort. Its first step has no branch, as half of those would be mispredicted. */
    uint64_t largest = binned[0];
    for (uint32_t n = 1; n < count; n++) {
        uint64_t key = MIN(binned[n], largest);
        largest ^= binned[n] ^ key;
        uint32_t place = n - 1;
        for (; place && keys[place - 1] > key; place--) keys[place] = keys[place - 1];
        keys[place] = key;
    }
    keys[count - 1] = largest;
}

static const char *order(Draws *draws, Draws *again, uint64_t *keys, uint32_t count, bool inverts) {
    const int number_bits = 32 - __builtin_clz(count);
    const int shift = 64 - (number_bits > BUCKET_BITS ? number_bits - BUCKET_BITS : 1);
    const uint64_t low = ((uint64_t)1 << number_bits) - 1, buckets = (uint64_t)1 << (64 - shift);
    uint32_t *starts = calloc(buckets + 1, sizeof *starts), fullest = 0;
    if (!starts) return NO_MEMORY;
    /* To draw the keys twice is as fast as to keep them, and takes no second array. */
    for (uint32_t n = 0; n < count; n++) starts[draws->next(draws->state) >> shift]++;
    for (uint32_t bucket = 0, total = 0; bucket <= buckets; bucket++) {
        if (starts[bucket] > fullest) fullest = starts[bucket];
        starts[bucket] = (total += starts[bucket]);
    }
    uint64_t *binned = malloc(fullest * sizeof *binned);
    const char *fault = binned ? NULL : NO_MEMORY, *differs = "the two generators differ";
    for (uint32_t n = 0; n < count && !fault; n++) {
        uint64_t key = (again->next(again->state) & ~low) | n;
        uint32_t place = --starts[key >> shift];
        if (place >= count) fault = differs;
        else keys[place] = key, PREFETCH(keys + place - MIN(place, 16));
    }
    for (uint32_t bucket = 0; bucket < buckets && !fault; bucket++) {
        uint32_t size = starts[bucket + 1] - starts[bucket];
        uint64_t *own = keys + starts[bucket];
        if (size > fullest) fault = differs;
        else if (size) sort_bucket(own, size, shift - BIN_BITS, binned);
        for (uint32_t n = 0; n < size && !fault; n++) own[n] &= low;
    }
    free(starts), free(binned);
    if (fault || !inverts) return fault;
    /* The upper halves are free to take the inverse. */
    for (uint64_t n = 0; n < count; n++) {
        if ((uint32_t)keys[n] >= count) return differs;
        PREFETCH(keys + MIN((uint32_t)keys[MIN(n + 32, count - 1)], count));
        keys[(uint32_t)keys[n]] |= n << 32;
    }
    for (uint32_t n = 0; n < count; n++) keys[n] >>= 32;
    return NULL;
}

static int generator(PyObject *capsule, void *out) {
    return (*(void **)out = PyCapsule_GetPointer(capsule, "BitGenerator")) != NULL;
}

PyObject *shuffle(PyObject *module, PyObject *args) {
    Draws *draws, *again;
    Integers out;
    int inverts;
    if (!PyArg_ParseTuple(args, "O&O&O&p", generator, &draws, generator, &again, writable_integers,
                          &out, &inverts))
        return NULL;
    const char *fault = out.count > INT32_MAX ? "it takes fewer than 2**31 numbers" : NULL;
    Py_BEGIN_ALLOW_THREADS
    if (out.count && !fault) fault = order(draws, again, (uint64_t *)out.at, out.count, inverts);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&out.view);
    return outcome(fault);
}
