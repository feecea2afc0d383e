/* Convolution and max pooling.

   For a tile of pixels, a block of columns is first copied to one aligned place, with the padding
   put in. A nonzero weight then costs one aligned load and one multiply-add for each vector, and
   its offset holds for an input of any size. */

#define MOST_SUMS (N_REGISTERS == 32 ? 16 : 12)
#define PREFETCHED_BYTES 2048 /* The weights come from memory, and the processor looks too little ahead. */

typedef struct {
  int64_t start, n_vectors; /* `start` counts bytes from the start of a plane. */
  int64_t in_masks[2];
  Words is_pixel[TILE_VECTORS]; /* The last tile may end within a vector. */
} Tile;

/* The vectors are spread evenly over the tiles, so that the last is no mere rest. */
static void find_tile(const Work *work, int64_t number, Tile *tile) {
  const int64_t size = work->program->element_bytes, n_bytes = work->n_images * pixels_of(work, work->value) * size;
  const int64_t n_vectors = divided_up(n_bytes, VECTOR_BYTES), n_tiles = divided_up(n_vectors, TILE_VECTORS);
  const int64_t first = n_vectors * number / n_tiles;
  tile->start = first * VECTOR_BYTES;
  tile->n_vectors = n_vectors * (number + 1) / n_tiles - first;
  tile->in_masks[0] = tile->start % (pixels_of(work, work->value) * size);
  tile->in_masks[1] = tile->start % (work->places[work->value].sizes[1] * size);
  memset(tile->is_pixel, 0, TILE_WIDTH);
  memset(tile->is_pixel, 0xff, least(n_bytes - tile->start, TILE_WIDTH));
}

/* Returns where a tap reads the tile in the source's first plane, and sets the pixels that count. */
INLINE const char *tap_source(const Work *work, const Tile *tile, int y, int x, Words *mask, const int n_vectors) {
  const Reading *reading = work->reading;
  const Tap *down = reading->taps[0] + y, *across = reading->taps[1] + x;
  FOR_VECTORS(v, n_vectors) mask[v] = v < n_vectors - 1 ? all_words(-1) : tile->is_pixel[v];
  FOR_VECTORS(a, 2) if ((a ? across : down)->mask) {
    const char *counts = (a ? across : down)->mask + tile->in_masks[a];
    __asm__("" : "+r"(counts)); /* Or GCC keeps each vector's offset on the stack. */
    FOR_VECTORS(v, n_vectors) mask[v] &= vector_at(counts, v);
  }
  return work->workspace + reading->phases.start + (down->phase * reading->n_phases[1] + across->phase) * reading->phases.pitch +
         tile->start + (down->shift + across->shift) * work->program->element_bytes;
}

INLINE int64_t source_pitch(const Work *work) {
  return work->reading->n_phases[0] * work->reading->n_phases[1] * work->reading->phases.pitch;
}

INLINE Word zero_word(const Value *value) { return value->is.zero_point * 0x01010101u; }

INLINE void copy_block(const Work *work, const Tile *tile, int64_t block, char *columns, const int arithmetic, const int n_vectors) {
  const Step *step = work->step;
  const int width = step->is.axes[1].window, height = step->is.axes[0].window, n_taps = height * width;
  const int first = block * step->block_size, n_columns = least(step->block_size, step->n_columns - first);
  const int64_t pitch = source_pitch(work);
  const Words zero = all_words(arithmetic == INT8 ? zero_word(work->program->values + step->is.source) : 0);
  int plane = first / n_taps, y = first % n_taps / width, x = first % width;
  for (int column = 0; column < least(n_taps, n_columns); column++) {
    Words mask[TILE_VECTORS];
    const char *from = tap_source(work, tile, y, x, mask, n_vectors) + plane * pitch;
    const char *end = columns + (1 + n_columns) * TILE_BYTES;
    for (char *to = columns + (1 + column) * TILE_BYTES; to < end; to += n_taps * TILE_BYTES, from += pitch)
      FOR_VECTORS(v, n_vectors) put_vector(to, v, either(mask[v], vector_at(from, v), zero));
    if (++x == width) x = 0, y++;
    if (y == height) y = 0, plane++;
  }
}

INLINE Words plus(Words a, Words b, const int arithmetic) {
  if (arithmetic == INT16) return saturated_sum(a, b);
  return arithmetic == FLOAT ? (Words)((Floats)a + (Floats)b) : (Words)((Unsigned)a + (Unsigned)b);
}

INLINE Words plus_product(Words sum, Words inputs, Words weight, const int arithmetic) {
  if (arithmetic == INT16) return wrapped_sum(sum, high_product(inputs, weight));
  return arithmetic == FLOAT ? (Words)multiply_add((Floats)inputs, (Floats)weight, (Floats)sum) : dot_add(inputs, weight, sum);
}

/* Every saturating addition is noted here, so none that saturates can go unseen. */
typedef struct {
  Words highest, lowest;
} Extremes;

INLINE void note(Extremes *seen, Words levels) {
  seen->highest = larger_halves(seen->highest, levels);
  seen->lowest = smaller_halves(seen->lowest, levels);
}

/* The last two arguments are constants, so that the sums stay in registers. A narrow tile takes
   several channels at once, or each addition would wait for the last. */
INLINE void add_records(const char *at, const char *end, const char *columns, char *all_sums, Extremes *seen,
                        const int arithmetic, const int n_vectors) {
  const int at_once = 4 * n_vectors <= MOST_SUMS ? 4 : 2 * n_vectors <= MOST_SUMS ? 2 : 1;
  const int entry_bytes = arithmetic == INT16 ? 16 : 24;
  while (at < end) {
    const Record *record = (const Record *)at;
    at = (const char *)(record + 1) + record->n_entries * entry_bytes;
    _Pragma("GCC unroll 1") for (int64_t first = 0; first < 4; first += at_once) {
      Words sums[4][TILE_VECTORS];
      FOR_VECTORS(r, at_once) FOR_VECTORS(v, n_vectors) sums[r][v] = (Words){0};
      for (const char *entry = (const char *)(record + 1); entry < at; entry += entry_bytes) {
        if (first == 0) __builtin_prefetch(entry + PREFETCHED_BYTES);
        FOR_VECTORS(r, at_once) {
          const char *inputs = columns + ((const uint16_t *)entry)[first + r];
          if (n_vectors > 1) __asm__("" : "+r"(inputs)); /* Intel's cores take an indexed operand more slowly. */
          const Words weight = arithmetic == INT16 ? all_halves(((const int16_t *)(entry + 8))[first + r])
                                                   : all_words(((const Word *)(entry + 8))[first + r]);
          FOR_VECTORS(v, n_vectors) {
            sums[r][v] = plus_product(sums[r][v], vector_at(inputs, v), weight, arithmetic);
#ifdef X86
            __asm__("" : "+v"(sums[r][v])); /* Or GCC keeps a second copy of each, of another type. */
#endif
          }
        }
      }
      FOR_VECTORS(r, at_once) {
        char *kept = all_sums + record->channels[first + r] * (n_vectors * VECTOR_BYTES);
        if (!record->is_first) FOR_VECTORS(v, n_vectors) {
          sums[r][v] = plus(sums[r][v], vector_at(kept, v), arithmetic);
          if (arithmetic == INT16) note(seen, sums[r][v]);
        }
        FOR_VECTORS(v, n_vectors) put_vector(kept, v, sums[r][v]);
      }
    }
  }
}

/* Adds the bias and the residual to the sums, activates them, and writes them to the result. */
INLINE void finish(const Work *work, const Tile *tile, const char *sums, int64_t first, int64_t end,
                   Extremes seen, const int arithmetic, const int n_vectors) {
  const StepFields step = work->step->is;
  const int64_t pitch = work->places[work->value].pitch;
  const Channel *channel = work->step->channels + first;
  char *result = plane_of(work, work->value, first) + tile->start;
  const char *residual = plane_of(work, step.residual < 0 ? work->value : step.residual, first) + tile->start;
  const Words is_last_pixel = tile->is_pixel[n_vectors - 1];
  for (int64_t c = first; c < end; c++, channel++, sums += n_vectors * VECTOR_BYTES, result += pitch, residual += pitch) {
    const Channel own = *channel;
    const Words bias = arithmetic == FLOAT ? (Words)all(own.bias) : all_halves(own.shift);
    Words values[TILE_VECTORS];
    FOR_VECTORS(v, n_vectors) values[v] = plus(vector_at(sums, v), bias, arithmetic);
    if (arithmetic == INT16) FOR_VECTORS(v, n_vectors) note(&seen, values[v]);
    if (step.residual >= 0) FOR_VECTORS(v, n_vectors) {
      const Words other = v < n_vectors - 1 ? vector_at(residual, v) : vector_at(residual, v) & is_last_pixel;
      values[v] = plus(values[v], arithmetic == FLOAT ? other : high_product(other, all_halves(own.ratio)), arithmetic);
      if (arithmetic == INT16) note(&seen, values[v]);
    }
    if (step.curve == CLAMP) FOR_VECTORS(v, n_vectors)
      values[v] = arithmetic == FLOAT ? (Words)clamped((Floats)values[v], all(step.low), all(step.high))
                                      : smaller_halves(larger_halves(values[v], all_halves(own.low)), all_halves(own.high));
    FOR_VECTORS(v, n_vectors) put_vector(result, v, values[v]);
    if (step.curve != CLAMP) activate(result, n_vectors, arithmetic == INT16, own.scale, step.curve, step.low);
  }
  if (arithmetic == INT16 && is_any((Words)(((Halves)seen.highest > INT16_LIMIT) | ((Halves)seen.lowest < -INT16_LIMIT))))
    *work->has_saturated = 1;
}

/* Brings exact sums to the result's grid, four channels to a word. */
static void finish_bytes(const Work *work, const Tile *tile, const char *sums, int64_t first, int64_t end) {
  const StepFields step = work->step->is;
  const Value *result = work->program->values + work->value;
  const int adds = step.residual >= 0, n_vectors = tile->n_vectors;
  const Value *residual = adds ? work->program->values + step.residual : result;
  const float level = result->steps[0], own_level = adds ? step.own_step : level;
  const Floats low = at_least(all(step.low / level), all(result->is.lowest));
  const Floats high = -at_least(all(-step.high / level), all(-result->is.highest));
  for (int64_t c = first; c < end; c += 4, sums += 4 * n_vectors * VECTOR_BYTES) {
    const Channel *channels = work->step->channels + c;
    char *to = plane_of(work, work->value, c / 4) + tile->start;
    const char *others = adds ? plane_of(work, step.residual, c / 4) + tile->start : to;
    float scales[4], shifts[4];
    FOR_VECTORS(r, 4) scales[r] = channels[r].scale / own_level, shifts[r] = channels[r].bias / own_level;
    for (int v = 0; v < n_vectors; v++) {
      Unsigned levels = {0}; /* A negative level borrows from the next byte, until the zero is added. */
      FOR_VECTORS(r, 4) {
        Floats value = as_floats(plus(vector_at(sums, r * n_vectors + v), all_words(channels[r].start), INT8));
        value = multiply_add(value, all(scales[r]), all(shifts[r]));
        if (adds) {
          const Floats own = clamped(value, all(step.own_low), all(step.own_high)) + ROUNDER - ROUNDER;
          const Floats other = as_floats(((vector_at(others, v) >> 8 * r) & 255) - residual->is.zero_point);
          value = multiply_add(own, all(own_level / level), other * (residual->steps[0] / level));
        }
        levels += (Unsigned)rounded(clamped(value, low, high)) << 8 * r;
      }
      put_vector(to, v, (Words)(levels + (Unsigned)all_words(zero_word(result))));
    }
  }
}

INLINE void convolve_tile(const Work *work, const Tile *tile, int64_t part, char *columns, char *sums,
                          const int arithmetic, const int n_vectors) {
  const Step *step = work->step;
  const int64_t first = step->n_groups * part / work->n_parts, end = step->n_groups * (part + 1) / work->n_parts;
  Extremes seen = {0};
  for (int64_t block = 0; block < step->n_blocks; block++) {
    const int64_t *starts = step->starts + block * step->n_groups;
    if (starts[first] == starts[end]) continue;
    copy_block(work, tile, block, columns, arithmetic, n_vectors);
    for (int64_t group = first; group < end; group++)
      add_records(step->records + starts[group], step->records + starts[group + 1], columns,
                  sums + (group - first) * step->group_size * n_vectors * VECTOR_BYTES, &seen, arithmetic, n_vectors);
  }
  const int64_t end_channel = least(end * step->group_size, work->program->values[work->value].is.n_channels);
  if (arithmetic == INT8) finish_bytes(work, tile, sums, first * step->group_size, end_channel);
  else finish(work, tile, sums, first * step->group_size, end_channel, seen, arithmetic, n_vectors);
}

static void convolve(const Work *work, int64_t item) {
  _Alignas(64) char columns[(1 + MOST_COLUMNS) * TILE_BYTES], sums[PART_CHANNELS * TILE_BYTES];
  Tile tile;
  find_tile(work, item / work->n_parts, &tile);
  memset(columns, 0, TILE_BYTES);
  const int arithmetic = work->program->arithmetic;
#define SIZED(arithmetic, n) convolve_tile(work, &tile, item % work->n_parts, columns, sums, arithmetic, n <= TILE_VECTORS ? n : 1)
#define CASE(n)                                                                                         \
  case n:                                                                                               \
    if (n <= TILE_VECTORS) arithmetic == FLOAT ? SIZED(FLOAT, n) : arithmetic == INT16 ? SIZED(INT16, n) : SIZED(INT8, n); \
    break;
  switch (tile.n_vectors) {
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
  }
#undef CASE
#undef SIZED
}

/* What stands in for the padding: the lowest value for a pooling, and else zero. */
static Word padding_word(const Work *work) {
  static const Word lowest[] = {[FLOAT] = (Word)0xff800000, [INT16] = (Word)0x80008000, [INT8] = 0};
  const Program *program = work->program;
  if (work->step->is.kind == MAX_POOL) return lowest[program->arithmetic];
  return program->arithmetic == INT8 ? zero_word(program->values + work->step->is.source) : 0;
}

INLINE Words larger(Words a, Words b, int arithmetic) {
  if (arithmetic == INT16) return larger_halves(a, b);
  if (arithmetic == INT8) return either((Words)((Bytes)a > (Bytes)b), a, b);
  return either(((Floats)a > (Floats)b) | ((Floats)a != (Floats)a), a, b); /* NaN stays NaN. */
}

static void max_pool(const Work *work, int64_t item) {
  const Program *program = work->program;
  const Words lowest = all_words(padding_word(work));
  const int64_t first = item * MOVED_PLANES, end = least(first + MOVED_PLANES, program->values[work->value].n_planes);
  const int64_t n_tiles = divided_up(work->n_images * pixels_of(work, work->value) * program->element_bytes, TILE_WIDTH);
  for (int64_t number = 0; number < n_tiles; number++) {
    Tile tile;
    find_tile(work, number, &tile);
    for (int64_t plane = first; plane < end; plane++) {
      Words best[TILE_VECTORS], mask[TILE_VECTORS];
      FOR_VECTORS(v, TILE_VECTORS) best[v] = lowest;
      for (int y = 0; y < work->step->is.axes[0].window; y++)
        for (int x = 0; x < work->step->is.axes[1].window; x++) {
          const char *from = tap_source(work, &tile, y, x, mask, TILE_VECTORS) + plane * source_pitch(work);
          FOR_VECTORS(v, TILE_VECTORS) best[v] = larger(best[v], either(mask[v], vector_at(from, v), lowest), program->arithmetic);
        }
      FOR_VECTORS(v, TILE_VECTORS) if (v < tile.n_vectors) put_vector(plane_of(work, work->value, plane) + tile.start, v, best[v]);
    }
  }
}
