/* The transforms of Winograd's F(4x4, 3x3), from Lavin and Gray (arXiv 1509.09308).

   A 4 x 4 tile of outputs is At [(G g Gt) . (Bt d B)] A, for a kernel g and 6 x 6 inputs d. The
   backward pass is the same convolution of the output's gradient with the flipped kernel. There the
   kernel's gradient is Gt [(Bt d B) . (A a At)] G, for the 4 x 4 activations a, so that one
   transform of the output's gradient serves both gradients. */

INLINE Floats plus(Floats sum, float factor, Floats value) {
  return multiply_add(all(factor), value, sum);
}

/* Each of these multiplies one line of a tile by a matrix. The line's values are `step` apart. */
INLINE void times_bt(const Floats *d, int step, Floats *out, int out_step) {
  const Floats d0 = d[0], d1 = d[step], d2 = d[2 * step];
  const Floats d3 = d[3 * step], d4 = d[4 * step], d5 = d[5 * step];
  const Floats even = plus(d4, -4, d2), odd = plus(d3, -4, d1), outer = d4 - d2, inner = d3 - d1;
  out[0] = plus(outer, 4, d0 - d2);
  out[out_step] = even + odd;
  out[2 * out_step] = even - odd;
  out[3 * out_step] = plus(outer, 2, inner);
  out[4 * out_step] = plus(outer, -2, inner);
  out[5 * out_step] = plus(d5 - d3, -4, inner);
}

INLINE void times_at(const Floats *m, int step, Floats *out, int out_step) {
  const Floats near_sum = m[step] + m[2 * step], near = m[step] - m[2 * step];
  const Floats far_sum = m[3 * step] + m[4 * step], far = m[3 * step] - m[4 * step];
  out[0] = m[0] + near_sum + far_sum;
  out[out_step] = plus(near, 2, far);
  out[2 * out_step] = plus(near_sum, 4, far_sum);
  out[3 * out_step] = plus(near + m[5 * step], 8, far);
}

INLINE void times_a(const Floats *a, int step, Floats *out, int out_step) {
  const Floats a0 = a[0], a1 = a[step], a2 = a[2 * step], a3 = a[3 * step];
  const Floats even = a0 + a2, odd = a1 + a3, far_even = plus(a0, 4, a2), far_odd = plus(a1, 4, a3);
  out[0] = a0;
  out[out_step] = even + odd;
  out[2 * out_step] = even - odd;
  out[3 * out_step] = plus(far_even, 2, far_odd);
  out[4 * out_step] = plus(far_even, -2, far_odd);
  out[5 * out_step] = a3;
}

INLINE void times_g(const Floats *g, int step, Floats *out, int out_step) {
  const Floats g0 = g[0], g1 = g[step], g2 = g[2 * step];
  const Floats near = (g0 + g2) * (-1.0f / 6), far = plus(g0, 4, g2) * (1.0f / 24);
  out[0] = g0 * 0.25f;
  out[out_step] = plus(near, -1.0f / 6, g1);
  out[2 * out_step] = plus(near, 1.0f / 6, g1);
  out[3 * out_step] = plus(far, 1.0f / 12, g1);
  out[4 * out_step] = plus(far, -1.0f / 12, g1);
  out[5 * out_step] = g2;
}

INLINE void times_gt(const Floats *u, int step, Floats *out, int out_step) {
  const Floats near = (u[step] + u[2 * step]) * (-1.0f / 6), far = u[3 * step] + u[4 * step];
  out[0] = plus(plus(near, 0.25f, u[0]), 1.0f / 24, far);
  out[out_step] = plus((u[2 * step] - u[step]) * (1.0f / 6), 1.0f / 12, u[3 * step] - u[4 * step]);
  out[2 * out_step] = plus(near + u[5 * step], 1.0f / 6, far);
}

/* The part of a map that a tile covers. */
typedef struct {
  int64_t corner;         /* the place of its first pixel that is in the map */
  int64_t down, across;   /* from one pixel to the next */
  unsigned rows, columns; /* a bit for each one that lies in the map */
  int is_streamed;
} Window;

/* Moves a place on. The empty assembly hides the sum from the compiler, which would otherwise
   compute the places of all pixels beforehand, and keep them on the stack. */
INLINE void move(int64_t *place, int64_t step) {
  *place += step;
  __asm__ volatile("" : "+r"(*place));
}

/* These two visit the rows and the pixels of a window that lie in the map. */
#define FOR_ROWS(i, size, window, channel)                                                         \
  int64_t row_ = (window).corner + (channel), next_, place;                                        \
  UNROLLED for (int i = 0; i < (size); i++)
#define FOR_PIXELS(i, j, size, window)                                                             \
  if (LIKELY((window).rows >> i & 1) && (next_ = row_, move(&row_, (window).down), 1))             \
    UNROLLED for (int j = 0; j < (size); j++)                                                      \
      if (LIKELY((window).columns >> j & 1) && (place = next_, move(&next_, (window).across), 1))
#define LIKELY(condition) __builtin_expect(condition, 1)

/* Bt d B of 6 x 6 values. If there is a `kept`, their inner 4 x 4 are stored there too. */
INLINE void transform_inputs(int64_t channel, int n, const Affine *affine, int has_other,
                             Window window, float *kept, Matrix tile) {
  Lanes lanes = lanes_of(affine, channel);
  if (!has_other) lanes.other = kept = NULL;
  else if (!lanes.other) __builtin_unreachable();
  Floats half[6][6], *const out = vector_at(tile.start + channel / LANES * tile.panel);
  FOR_ROWS(i, 6, window, channel) {
    Floats line[6] = {0};
    FOR_PIXELS(i, j, 6, window) {
      line[j] = value_at(&lanes, place, n);
      if (kept && i % 5 && j % 5) store_or_stream(kept + place, line[j], n, window.is_streamed);
    }
    times_bt(line, 1, half[i], 1);
  }
  UNROLLED for (int j = 0; j < 6; j++) times_bt(&half[0][j], 6, out + j, 6);
}

/* A a At of 4 x 4 activations. */
INLINE void transform_activations(int64_t channel, int n, const Affine *affine, Window window,
                                  Matrix tile) {
  Lanes lanes = lanes_of(affine, channel);
  lanes.other = NULL;
  Floats half[4][6], *const out = vector_at(tile.start + channel / LANES * tile.panel);
  FOR_ROWS(i, 4, window, channel) {
    Floats line[4] = {0};
    FOR_PIXELS(i, j, 4, window) line[j] = value_at(&lanes, place, n);
    times_a(line, 1, half[i], 1);
  }
  UNROLLED for (int j = 0; j < 6; j++) times_a(&half[0][j], 6, out + j, 6);
}

/* At m, which leaves each row of the tile to be multiplied by A. */
INLINE void begin_outputs(int64_t channel, Matrix tile, Floats half[4][6]) {
  const Floats *const products = vector_at(tile.start + channel / LANES * tile.panel);
  UNROLLED for (int j = 0; j < 6; j++) times_at(products + j, 6, &half[0][j], 6);
}

/* Stores a tile of y and adds it to the sums. With `sets_pivot`, its first pixel is their pivot. */
INLINE void store_outputs(int64_t channel, int n, const Layer *layer, Window window, Matrix tile,
                          const Sums *sums, int sets_pivot) {
  float *const y = layer->y;
  const Floats bias = layer->bias ? load_some(layer->bias + channel, n) : all(0);
  Floats half[4][6], first = all(0), second = all(0), pivot = *vector_at(sums->pivot + channel);
  begin_outputs(channel, tile, half);
  FOR_ROWS(i, 4, window, channel) {
    Floats line[4];
    half[i][1] += bias; /* This position counts once in each output of the row. */
    times_at(half[i], 1, line, 1);
    if (i == 0 && sets_pivot) *vector_at(sums->pivot + channel) = pivot = line[0];
    FOR_PIXELS(i, j, 4, window) {
      store_or_stream(y + place, line[j], n, window.is_streamed);
      const Floats distance = line[j] - pivot;
      first += distance;
      second = multiply_add(distance, distance, second);
    }
  }
  add_sums(sums, channel, first, second);
}

/* Takes a tile of the activation's gradient back to x and the skip. */
INLINE void tile_backward(int64_t channel, int n, const Layer *layer, const Affine *activation,
                           int is_plain, Window window, Matrix tile, const Sums *sums) {
  Backward back = begin_backward(layer, activation, channel, n);
  if (is_plain) back.activation = back.d_activation = back.d_skip = NULL;
  Floats half[4][6];
  begin_outputs(channel, tile, half);
  FOR_ROWS(i, 4, window, channel) {
    Floats line[4];
    times_at(half[i], 1, line, 1);
    FOR_PIXELS(i, j, 4, window) pixel_backward(&back, line[j], place, n, window.is_streamed);
  }
  add_sums(sums, channel, back.first, back.second);
}

/* A kernel as a pass sees it. The backward pass flips it and swaps its channels. */
typedef struct {
  int64_t n_sources, n_sinks;
  int64_t start, source, sink, down, across; /* the first weight's place, and the steps from it */
  int64_t panel, position;                   /* the steps of its transformed form */
} Kernel;

/* The lanes of a kernel's weights are `step` apart. */
INLINE Floats load_spread(const float *place, int64_t step, int n) {
  if (step == 1) return load_some(place, n);
  Floats value = {0};
  if (n == LANES) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) value[lane] = place[lane * step];
  } else {
    for (int lane = 0; lane < n; lane++) value[lane] = place[lane * step];
  }
  return value;
}

INLINE void store_spread(float *place, int64_t step, Floats value, int n) {
  if (step == 1) return store_some(place, value, n);
  for (int lane = 0; lane < n; lane++) place[lane * step] = value[lane];
}

/* G g Gt for the weights from every source channel to one vector of sink channels. */
static void transform_weights(const Kernel *kernel, int64_t vector, const float *weight,
                              float *out) {
  const int n = least(LANES, kernel->n_sinks - vector * LANES);
  weight += kernel->start + vector * LANES * kernel->sink;
  out += vector * kernel->panel;
  for (int64_t source = 0; source < kernel->n_sources; source++) {
    Floats g[3][3], half[3][6], whole[6][6];
    UNROLLED for (int i = 0; i < 3; i++) {
      UNROLLED for (int j = 0; j < 3; j++) {
        const int64_t place = source * kernel->source + i * kernel->down + j * kernel->across;
        g[i][j] = load_spread(weight + place, kernel->sink, n);
      }
      times_g(g[i], 1, half[i], 1);
    }
    UNROLLED for (int j = 0; j < 6; j++) times_g(&half[0][j], 6, &whole[0][j], 6);
    for (int p = 0; p < N_POSITIONS; p++)
      *vector_at(out + p * kernel->position + source * LANES) = whole[p / 6][p % 6];
  }
  for (int p = 0; kernel->n_sinks <= LANES && p < N_POSITIONS; p++)
    change_pairing(out + p * kernel->position, kernel->n_sources, 1);
}

/* Gt u G of the sum of `n_parts` transformed gradients, for one vector of sink channels. */
static void store_weight_gradient(const Kernel *kernel, int64_t vector, float *const *parts,
                                  int64_t n_parts, float *gradient) {
  const int n = least(LANES, kernel->n_sinks - vector * LANES);
  gradient += kernel->start + vector * LANES * kernel->sink;
  for (int64_t p = 0; kernel->n_sinks <= LANES && p < n_parts * N_POSITIONS; p++)
    change_pairing(parts[p / N_POSITIONS] + p % N_POSITIONS * kernel->position,
                   kernel->n_sources, 0);
  for (int64_t source = 0; source < kernel->n_sources; source++) {
    Floats whole[6][6], half[3][6], g[3];
    for (int p = 0; p < N_POSITIONS; p++) {
      const int64_t place = vector * kernel->panel + p * kernel->position + source * LANES;
      Floats sum = *vector_at(parts[0] + place);
      for (int64_t part = 1; part < n_parts; part++) sum += *vector_at(parts[part] + place);
      whole[p / 6][p % 6] = sum;
    }
    UNROLLED for (int j = 0; j < 6; j++) times_gt(&whole[0][j], 6, &half[0][j], 6);
    UNROLLED for (int i = 0; i < 3; i++) {
      times_gt(half[i], 1, g, 1);
      UNROLLED for (int j = 0; j < 3; j++) {
        const int64_t place = source * kernel->source + i * kernel->down + j * kernel->across;
        store_spread(gradient + place, kernel->sink, g[j], n);
      }
    }
  }
}
