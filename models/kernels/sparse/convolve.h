/* The convolution. A weight is one offset into the planes, so a tile of consecutive pixels takes
   one unaligned load and one multiply-add for each vector and nonzero weight. */

#define MOST_VECTORS (N_REGISTERS == 32 ? 16 : 12)     /* of a tile, for one channel at a time */
#define MOST_DENSE_VECTORS (N_REGISTERS == 32 ? 6 : 3) /* for four, which share each load */

/* Add the residual, activate, and write one channel's tile. */
INLINE void finish_floats(const Operation *op, Word *workspace, int64_t channel, int64_t pixel,
                          Words *sums, const int n_vectors) {
  int64_t place = channel * op->result.plane + pixel;
  Word *result = workspace + op->result.start + place;
  if (op->residual.n_planes) {
    const Word *residual = workspace + op->residual.start + place;
    UNROLLED for (int v = 0; v < n_vectors; v++) {
      sums[v] = (Words)((Floats)sums[v] + (Floats)load(residual + v * LANES));
    }
  }
  if (op->activation == CLAMP) {
    Floats low = all(op->low), high = all(op->high);
    UNROLLED for (int v = 0; v < n_vectors; v++) sums[v] = (Words)clamped((Floats)sums[v], low, high);
  }
  if (op->result.is_padded) {
    const Word *mask = op->mask + pixel;
    UNROLLED for (int v = 0; v < n_vectors; v++) sums[v] &= load(mask + v * LANES);
  }
  UNROLLED for (int v = 0; v < n_vectors; v++) store(result + v * LANES, sums[v]);
}

/* Bring a tile's integer sums to the result's grid, four channels to a word. */
static void finish_integers(const Operation *op, const Part *part, const Share *share,
                            int64_t pixel, int n_vectors) {
  const Floats own_low = all(op->own_low), own_high = all(op->own_high);
  const Floats low = all(op->low), high = all(op->high);
  const Floats own_scale = all(op->own_scale), residual_scale = all(op->residual_scale);
  const Words zero = all_words(op->result.zero), residual_zero = all_words(op->residual.zero & 255);
  const Word *sums = share->scratch, *mask = op->result.is_padded ? op->mask + pixel : 0;
  const int adds = op->residual.n_planes > 0;
  for (int64_t channel = part->first_channel; channel < part->end_channel; channel += 4) {
    int64_t place = channel / 4 * op->result.plane + pixel;
    Word *result = share->workspace + op->result.start + place;
    const Word *residual = share->workspace + op->residual.start + place;
    const float *scales = op->scales + channel, *shifts = op->shifts + channel;
    for (int at = 0; at < n_vectors * LANES; at += LANES) {
      Unsigned levels = {0}; /* a negative level borrows from the next byte, until `zero` is added */
      UNROLLED for (int row = 0; row < 4; row++) {
        Floats value = as_floats(load(sums + row * n_vectors * LANES + at));
        value = multiply_add(value, all(scales[row]), all(shifts[row]));
        if (adds) {
          Floats own = clamped(value, own_low, own_high) + ROUNDER - ROUNDER;
          Floats other = as_floats(((load(residual + at) >> 8 * row) & 255) - residual_zero);
          value = multiply_add(own, own_scale, other * residual_scale);
        }
        levels += (Unsigned)rounded(clamped(value, low, high)) << 8 * row;
      }
      if (mask) levels &= (Unsigned)load(mask + at);
      store(result + at, (Words)(levels + (Unsigned)zero));
    }
    sums += 4 * n_vectors * LANES;
  }
}

/* The last three arguments are constants, so that the sums stay in registers. */
INLINE void sum_tile(const Operation *op, const Part *part, const Share *share, int64_t pixel,
                     const int is_integer, const int n_rows, const int n_vectors) {
  const Operation own = *op; /* a copy, which no store can be taken to change */
  Word *const workspace = share->workspace, *const scratch = share->scratch;
  const char *source = (const char *)(workspace + own.source.start + pixel);
  const Word *word = own.stream + part->first_word, *const end = own.stream + part->end_word;
  const int64_t first_channel = part->first_channel;
  while (word < end) {
    const Word header = word[0], channel = header & CHANNEL;
    const Word *const next = word + 2 + word[1] * (1 + n_rows);
    Word *partial = scratch + (channel - first_channel) * n_vectors * LANES;
    Words sums[4][MOST_VECTORS];
    if (header & IS_FIRST) {
      UNROLLED for (int row = 0; row < n_rows; row++) {
        UNROLLED for (int v = 0; v < n_vectors; v++) sums[row][v] = all_words(own.bias[channel + row]);
      }
    } else {
      UNROLLED for (int row = 0; row < n_rows; row++) {
        UNROLLED for (int v = 0; v < n_vectors; v++) {
          sums[row][v] = load(partial + (row * n_vectors + v) * LANES);
        }
      }
    }
    for (word += 2; word < next; word += 1 + n_rows) {
      const Word *inputs = (const Word *)(source + word[0]);
      __asm__("" : "+r"(inputs)); /* Intel's cores take an indexed operand more slowly */
      Words values[MOST_VECTORS];
      UNROLLED for (int v = 0; v < n_vectors; v++) values[v] = load(inputs + v * LANES);
      UNROLLED for (int row = 0; row < n_rows; row++) {
        const Words weight = all_words(word[1 + row]);
        UNROLLED for (int v = 0; v < n_vectors; v++) {
          Words *sum = &sums[row][v];
          *sum = is_integer ? dot_add(values[v], weight, *sum)
                            : (Words)multiply_add((Floats)values[v], (Floats)weight, (Floats)*sum);
        }
      }
    }
    if (is_integer || !(header & IS_LAST)) {
      UNROLLED for (int row = 0; row < n_rows; row++) {
        UNROLLED for (int v = 0; v < n_vectors; v++) {
          store(partial + (row * n_vectors + v) * LANES, sums[row][v]);
        }
      }
    } else {
      UNROLLED for (int row = 0; row < n_rows; row++) {
        finish_floats(&own, workspace, channel + row, pixel, sums[row], n_vectors);
      }
    }
  }
}

static void convolve_tile(const Operation *op, const Part *part, const Share *share, int64_t pixel,
                          int n_vectors) {
#define SIZED(is_integer, n_rows, size, largest) \
  if (size <= largest) sum_tile(op, part, share, pixel, is_integer, n_rows, size <= largest ? size : 1)
#define CASE(size)                                                      \
  case size:                                                            \
    if (op->n_rows == 1 && op->source.is_integer) { SIZED(1, 1, size, MOST_VECTORS); } \
    else if (op->n_rows == 1) { SIZED(0, 1, size, MOST_VECTORS); }      \
    else if (op->source.is_integer) { SIZED(1, 4, size, MOST_DENSE_VECTORS); } \
    else { SIZED(0, 4, size, MOST_DENSE_VECTORS); }                     \
    break;
  switch (n_vectors) {
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
    CASE(9) CASE(10) CASE(11) CASE(12) CASE(13) CASE(14) CASE(15) CASE(16)
  }
#undef CASE
#undef SIZED
}

static void convolve(const Operation *op, const Share *share) {
  const Buffer *result = &op->result;
  const int64_t n_vectors = n_vectors_in(result, share->n_images);
  const int64_t n_tiles = (n_vectors + op->n_vectors - 1) / op->n_vectors;
  const int64_t per_word = result->is_integer ? 4 : 1;
  FOR_OWN(item, n_tiles * op->n_parts, share) {
    const Part *part = op->parts + item % op->n_parts;
    const int64_t tile = item / op->n_parts, first = n_vectors * tile / n_tiles;
    const int64_t size = n_vectors * (tile + 1) / n_tiles - first, pixel = first * LANES;
    convolve_tile(op, part, share, pixel, size);
    if (result->is_integer) finish_integers(op, part, share, pixel, size);
    const int is_outer = result->is_padded && (tile == 0 || tile == n_tiles - 1);
    if (!is_outer && op->activation == CLAMP) continue;
    for (int64_t n = part->first_channel / per_word; n < part->end_channel / per_word; n++) {
      Word *plane = share->workspace + result->start + n * result->plane;
      if (op->activation != CLAMP) activate(plane + pixel, size, op->activation, op->low);
      if (is_outer && tile == 0) fill(plane - result->margin, result->margin, result->zero);
      if (is_outer && tile == n_tiles - 1) fill(plane + n_vectors * LANES, result->margin, result->zero);
    }
  }
}
