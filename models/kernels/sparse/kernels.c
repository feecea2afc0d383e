/* The arithmetic. The build compiles it once for each instruction set, whose name is INSTRUCTIONS. */

#include "../vectors.h"

#include "program.h"

#define VECTOR_BYTES (4 * LANES)
#define TILE_VECTORS (LANES > 4 ? TILE_BYTES / VECTOR_BYTES : 8) /* More would not fit the registers. */
#define TILE_WIDTH (TILE_VECTORS * VECTOR_BYTES)
#define FOR_VECTORS(v, n) UNROLLED for (int v = 0; v < (n); v++)

INLINE Words vector_at(const void *place, int64_t v) { return load((const Word *)place + v * LANES); }
INLINE void put_vector(void *place, int64_t v, Words value) { store((Word *)place + v * LANES, value); }

INLINE char *plane_of(const Work *work, int64_t value, int64_t plane) {
  return work->workspace + work->places[value].start + plane * work->places[value].pitch;
}

INLINE int64_t pixels_of(const Work *work, int64_t value) {
  return work->places[value].sizes[0] * work->places[value].sizes[1];
}

#include "activations.h"
#include "convolve.h"
#include "tensors.h"

#define TEXT(name) #name
#define NAMED(name) const Kernels name = {TEXT(name), TILE_WIDTH, BYTE_PAIRS_SATURATE, read_tensor, write_tensor, gather, max_pool, convolve}
NAMED(INSTRUCTIONS);
