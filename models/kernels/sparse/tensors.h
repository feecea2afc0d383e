/* The operations that only move values: between tensors and planes, and into phases. */

typedef int16_t Narrow __attribute__((vector_size(2 * LANES), aligned(2)));

/* Lane i of the result is lane `index` of `a`, or from LANES on of `b`. `index` is a formula in i. */
#ifdef __clang__
#define SHUFFLED(a, b, index) \
  ({ Words picked; UNROLLED for (int i = 0; i < LANES; i++) picked[i] = ((index) < LANES ? a : b)[(index) % LANES]; picked; })
#else
#define SHUFFLED(a, b, index) \
  ({ Words lanes = {0}; UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = (index); __builtin_shuffle(a, b, lanes); })
#endif

/* Each round swaps one bit of the row's number with that bit of the lane's. */
INLINE void transpose(Words rows[LANES]) {
#define ROUND(bit)                                                       \
  if (bit < LANES) FOR_VECTORS(r, LANES) if (!(r & bit)) {               \
    const Words a = rows[r], b = rows[(r | bit) % LANES];                \
    rows[r] = SHUFFLED(a, b, i & bit ? LANES + i - bit : i);             \
    rows[(r | bit) % LANES] = SHUFFLED(a, b, i & bit ? LANES + i : i + bit); \
  }
  ROUND(1) ROUND(2) ROUND(4) ROUND(8)
#undef ROUND
}

/* Writes a whole vector, so the pixels of a plane have to come in order. In 16 bits it raises
   `largest` to the values' sizes, as a float's bits, which puts NaN above all numbers. */
INLINE void encode(const Work *work, Floats values, int64_t channel, int64_t pixel, Words *largest, const int arithmetic) {
  const Value *value = work->program->values + work->value;
  if (arithmetic == INT16) {
    values *= 1 / value->steps[channel];
    *(Narrow *)(plane_of(work, work->value, channel) + 2 * pixel) = __builtin_convertvector(rounded(values), Narrow);
    const Words sizes = (Words)values & 0x7fffffff;
    *largest = either(sizes > *largest, sizes, *largest);
    return;
  }
  Word *to = (Word *)plane_of(work, work->value, arithmetic == INT8 ? channel / 4 : channel) + pixel;
  if (arithmetic == FLOAT) {
    store(to, (Words)values);
  } else {
    values = clamped(values / value->steps[0], all(value->is.lowest), all(value->is.highest));
    const Unsigned codes = (Unsigned)((rounded(values) + value->is.zero_point) & 255) << 8 * (channel % 4);
    store(to, (Words)codes | (load(to) & (Word)~(255u << 8 * (channel % 4))));
  }
}

INLINE Floats decoded(const Work *work, int64_t channel, int64_t pixel, const int arithmetic) {
  const Value *value = work->program->values + work->value;
  const char *plane = plane_of(work, work->value, arithmetic == INT8 ? channel / 4 : channel);
  if (arithmetic == FLOAT) return (Floats)load((const Word *)plane + pixel);
  if (arithmetic == INT16) return as_floats(widened((const int16_t *)plane + pixel)) * value->steps[channel];
  return as_floats((load((const Word *)plane + pixel) >> 8 * (channel % 4) & 255) - value->is.zero_point) * value->steps[0];
}

INLINE void exchange(const Work *shared, int64_t item, const int is_input, const int arithmetic) {
  const Work copy = *shared, *work = &copy;
  const int64_t n_channels = work->program->values[work->value].is.n_channels, n_pixels = pixels_of(work, work->value);
  const int64_t first = item * MOVED_CHANNELS, end = least(first + MOVED_CHANNELS, n_channels);
  Words largest = {0};
  for (int64_t channel = first; n_pixels > 1 && channel < end; channel++)
    for (int64_t image = 0; image < work->n_images; image++)
      for (int64_t pixel = 0; pixel < n_pixels; pixel += LANES) {
        float *values = work->tensor + (image * n_channels + channel) * n_pixels + pixel;
        const int n = least(LANES, n_pixels - pixel);
        if (is_input) encode(work, load_some(values, n), channel, image * n_pixels + pixel, &largest, arithmetic);
        else store_some(values, decoded(work, channel, image * n_pixels + pixel, arithmetic), n);
      }
  /* With one pixel an image, the tensor is the planes transposed. */
  for (int64_t image = 0; n_pixels == 1 && image < work->n_images; image += LANES)
    for (int64_t channel = first; channel < end; channel += LANES) {
      float *corner = work->tensor + image * n_channels + channel;
      const int n_rows = least(LANES, work->n_images - image), n_columns = least(LANES, end - channel);
      Words square[LANES];
      FOR_VECTORS(r, LANES) {
        if (is_input) square[r] = r < n_rows ? (Words)load_some(corner + r * n_channels, n_columns) : (Words){0};
        else square[r] = r < n_columns ? (Words)decoded(work, channel + r, image, arithmetic) : (Words){0};
      }
      transpose(square);
      FOR_VECTORS(r, LANES) {
        if (is_input && r < n_columns) encode(work, (Floats)square[r], channel + r, image, &largest, arithmetic);
        if (!is_input && r < n_rows) store_some(corner + r * n_channels, (Floats)square[r], n_columns);
      }
    }
  if (is_any(largest > (Words)all(INT16_LIMIT))) *work->has_saturated = 1;
  const int shown = NONZERO * is_any(largest > 0) | DISTINCT * is_any(largest > (Words)all(INT16_FAINT));
  if (shown & ~*work->shown) *work->shown |= shown;
}

#define EXCHANGE(is_input)                                            \
  switch (work->program->arithmetic) {                                \
  case FLOAT: return exchange(work, item, is_input, FLOAT);           \
  case INT16: return exchange(work, item, is_input, INT16);           \
  default: return exchange(work, item, is_input, INT8);               \
  }

static void read_tensor(const Work *work, int64_t item) { EXCHANGE(1) }
static void write_tensor(const Work *work, int64_t item) { EXCHANGE(0) }

/* These two may write up to a vector too much, so the rows of a plane have to come in order. */
INLINE void fill(char *to, int64_t n_bytes, Words padding) {
  for (int64_t at = 0; at < n_bytes; at += VECTOR_BYTES) put_vector(to + at, 0, padding);
}

INLINE void copy_strided(const char *from, int64_t stride, char *to, int64_t count, const int size) {
  if (stride == 1) {
    for (int64_t at = 0; at < count * size; at += VECTOR_BYTES) put_vector(to + at, 0, vector_at(from + at, 0));
  } else if (stride == 2 && size == 2) {
    for (int64_t v = 0; v * LANES < count; v++) ((Narrow *)to)[v] = __builtin_convertvector(vector_at(from, v), Narrow);
  } else if (stride == 2) {
    for (int64_t v = 0; v * LANES < count; v++) put_vector(to, v, SHUFFLED(vector_at(from, 2 * v), vector_at(from, 2 * v + 1), 2 * i));
  } else {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + i * stride * size, size);
  }
}

INLINE void gather_phase(const Work *work, const char *plane, int64_t top, int64_t left, char *to, const int size) {
  const Place source = work->places[work->step->is.source];
  const int64_t height = work->reading->phases.sizes[0], width = work->reading->phases.sizes[1];
  const int64_t down = work->step->is.axes[0].stride, across = work->step->is.axes[1].stride, n_images = work->n_images;
  const int64_t count = least(width, divided_up(greater(source.sizes[1] - left, 0), across));
  const Words padding = all_words(padding_word(work));
  for (int64_t image = 0; image < n_images; image++)
    for (int64_t y = top; y < top + height * down; y += down, to += width * size) {
      const int64_t n_real = y < source.sizes[0] ? count : 0;
      if (n_real) copy_strided(plane + ((image * source.sizes[0] + y) * source.sizes[1] + left) * size, across, to, n_real, size);
      fill(to + n_real * size, (width - n_real) * size, padding);
    }
}

static void gather(const Work *work, int64_t item) {
  const Reading *reading = work->reading;
  const int64_t source = work->step->is.source, first = item * MOVED_PLANES;
  char *to = work->workspace + reading->phases.start + first * source_pitch(work);
  for (int64_t plane = first; plane < least(first + MOVED_PLANES, work->program->values[source].n_planes); plane++)
    for (int y = 0; y < reading->n_phases[0]; y++)
      for (int x = 0; x < reading->n_phases[1]; x++, to += reading->phases.pitch) {
        const int64_t top = reading->origins[0][y], left = reading->origins[1][x];
        if (work->program->element_bytes == 2) gather_phase(work, plane_of(work, source, plane), top, left, to, 2);
        else gather_phase(work, plane_of(work, source, plane), top, left, to, 4);
      }
}
