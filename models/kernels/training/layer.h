/* One layer of a training pass, and its work on a single pixel.

   A layer computes activation = ReLU(BatchNorm(x) + skip) and y = convolution(activation), and
   measures the moments of y for the next BatchNorm. Each part is optional: a null pointer leaves
   it out. Maps are stored with their channels last, so a vector holds neighbouring channels.
   Those that are written must begin at a multiple of 64 bytes. */

#include <math.h>

/* `layer.py` has the same fields. A name that starts with d_ is a gradient. */
typedef struct {
  int64_t n_threads, n_images, height, width, n_inputs;
  int64_t is_rectified;
  int64_t owns_moments; /* Then `moments` were measured on x, and their gradient is added to x's. */
  double epsilon;
  const float *x, *moments, *gamma, *beta, *skip; /* Moments are the means, then the variances. */
  float *activation; /* It is stored only with a skip, or without a convolution. */
  int64_t n_outputs, padding, stride, weight_strides[4];
  const float *weight, *bias;
  float *y, *y_moments;
  const float *d_y, *d_y_moments, *d_activation;
  float *d_x, *d_moments, *d_gamma, *d_beta, *d_skip, *d_weight;
} Layer;

/* The values max(floor, x * scale + shift + other), with a scale and a shift for each channel.
   BatchNorm's output has this form, and so has the gradient of its input. */
typedef struct {
  const float *x, *other;
  float *scale, *shift;
  float floor;
} Affine;

/* Two sums for each channel. Floats gather a few hundred pixels, and doubles the whole batch. */
typedef struct {
  float *first, *second, *pivot;
  double *totals;
} Sums;

INLINE int64_t vectors_for(int64_t n_channels) { return (n_channels + LANES - 1) / LANES; }
INLINE int64_t padded(int64_t n_channels) { return vectors_for(n_channels) * LANES; }
INLINE Floats *vector_at(const float *place) { return (Floats *)place; }

/* Calls `work` for each vector of channels, with its first channel and its number of channels.
   Whole vectors get their own copy of the code, which needs no masks. */
#define FOR_CHANNELS(n_channels, work, ...)                                                        \
  do {                                                                                             \
    int64_t first_ = 0;                                                                            \
    for (; first_ + LANES <= (n_channels); first_ += LANES) work(first_, LANES, __VA_ARGS__);      \
    if (first_ < (n_channels)) work(first_, (n_channels) % LANES, __VA_ARGS__);                    \
  } while (0)

/* Hands out scratch memory in whole cache lines. Without a start, it only counts. */
typedef struct {
  char *start;
  int64_t n_bytes;
} Arena;

static void *take(Arena *arena, int64_t n_floats) {
  void *place = arena->start ? arena->start + arena->n_bytes : NULL;
  arena->n_bytes += (n_floats + 15) / 16 * 64;
  return place;
}

static Affine new_affine(Arena *arena, int64_t n_channels) {
  float *scale = take(arena, n_channels), *shift = take(arena, n_channels);
  return (Affine){NULL, NULL, scale, shift, -INFINITY};
}

static void set_identity(Affine *affine, const float *x, int64_t n_channels) {
  affine->x = x;
  for (int64_t c = 0; c < padded(n_channels); c++) affine->scale[c] = 1, affine->shift[c] = 0;
}

static double inverse_deviation(const Layer *layer, int64_t channel) {
  return 1 / sqrt(layer->moments[layer->n_inputs + channel] + layer->epsilon);
}

static void set_activation(Affine *affine, const Layer *layer) {
  set_identity(affine, layer->x, layer->n_inputs);
  affine->other = layer->skip;
  affine->floor = layer->is_rectified ? 0 : -INFINITY;
  for (int64_t c = 0; layer->moments && c < layer->n_inputs; c++) {
    affine->scale[c] = inverse_deviation(layer, c) * (layer->gamma ? layer->gamma[c] : 1);
    affine->shift[c] =
        (layer->beta ? layer->beta[c] : 0) - (double)layer->moments[c] * affine->scale[c];
  }
}

/* The whole gradient of a map: its direct one, and what reaches it through its moments. */
static void set_gradient(Affine *affine, const float *map, const float *moments, const float *d_map,
                         const float *d_moments, int64_t n_channels, int64_t n_pixels) {
  set_identity(affine, d_moments ? map : d_map, n_channels);
  affine->other = d_moments ? d_map : NULL;
  for (int64_t c = 0; d_moments && c < n_channels; c++) {
    affine->scale[c] = 2.0 * d_moments[n_channels + c] / n_pixels;
    affine->shift[c] = (double)d_moments[c] / n_pixels - (double)affine->scale[c] * moments[c];
  }
}

/* An `Affine` for one vector of channels, which the compiler can keep in registers. */
typedef struct {
  const float *x, *other;
  Floats scale, shift, floor;
} Lanes;

INLINE Lanes lanes_of(const Affine *affine, int64_t channel) {
  return (Lanes){affine->x, affine->other, *vector_at(affine->scale + channel),
                 *vector_at(affine->shift + channel), all(affine->floor)};
}

INLINE Floats value_at(const Lanes *lanes, int64_t place, int n) {
  Floats value = multiply_add(load_some(lanes->x + place, n), lanes->scale, lanes->shift);
  if (lanes->other) value += load_some(lanes->other + place, n);
  return at_least(value, lanes->floor);
}

static Sums new_sums(Arena *arena, int64_t n_channels) {
  float *first = take(arena, n_channels), *second = take(arena, n_channels);
  float *pivot = take(arena, n_channels);
  const Sums sums = {first, second, pivot, take(arena, 4 * n_channels)};
  if (arena->start) memset(first, 0, arena->start + arena->n_bytes - (char *)first);
  return sums;
}

/* Moves the floats into the doubles. For moments, the floats hold `n_pixels` distances from the
   pivot and their squares, since plain squares would lose a small variance beside a large mean. */
static void carry(const Sums *sums, int64_t n_channels, int64_t n_pixels) {
  for (int64_t c = 0; c < n_channels; c++) {
    const double first = sums->first[c], pivot = n_pixels ? sums->pivot[c] : 0;
    sums->totals[c] += first + n_pixels * pivot;
    sums->totals[n_channels + c] += sums->second[c] + pivot * (2 * first + n_pixels * pivot);
    sums->first[c] = sums->second[c] = 0;
  }
}

/* The threads' sums are added in a fixed order, so that runs repeat. */
static double total(const Sums *sums, int64_t n_threads, int64_t index) {
  double sum = 0;
  for (int64_t thread = 0; thread < n_threads; thread++) sum += sums[thread].totals[index];
  return sum;
}

static void store_moments(float *moments, const Sums *sums, int64_t n_threads, int64_t n_channels,
                          int64_t n_pixels) {
  for (int64_t c = 0; c < n_channels; c++) {
    const double mean = total(sums, n_threads, c) / n_pixels;
    const double variance = total(sums, n_threads, n_channels + c) / n_pixels - mean * mean;
    moments[c] = mean;
    moments[n_channels + c] = variance < 0 ? 0 : variance;
  }
}

/* What the way back through ReLU, the sum and BatchNorm needs for one vector of channels. */
typedef struct {
  Lanes norm;
  const float *activation, *d_activation;
  float *d_x, *d_skip;
  Floats mean, first, second;
} Backward;

INLINE Backward begin_backward(const Layer *layer, const Affine *activation, int64_t channel, int n) {
  const Floats mean = layer->moments ? load_some(layer->moments + channel, n) : all(0);
  return (Backward){lanes_of(activation, channel),
                  layer->activation,
                  layer->d_activation,
                  layer->d_x,
                  layer->d_skip,
                  mean};
}

/* `gradient` is what the convolution sends to this pixel of the activation. */
INLINE void pixel_backward(Backward *back, Floats gradient, int64_t place, int n, int is_streamed) {
  const Floats x = load_some(back->norm.x + place, n);
  const Floats value = back->activation ? load_some(back->activation + place, n)
                                        : multiply_add(x, back->norm.scale, back->norm.shift);
  if (back->d_activation) gradient += load_some(back->d_activation + place, n);
  gradient = (Floats)((Words)gradient & ~(value <= back->norm.floor));
  back->first += gradient;
  back->second = multiply_add(gradient, x - back->mean, back->second);
  store_or_stream(back->d_x + place, gradient * back->norm.scale, n, is_streamed);
  if (back->d_skip) store_or_stream(back->d_skip + place, gradient, n, is_streamed);
}

INLINE void add_sums(const Sums *sums, int64_t channel, Floats first, Floats second) {
  *vector_at(sums->first + channel) += first;
  *vector_at(sums->second + channel) += second;
}

static void store_norm_gradients(const Layer *layer, const Affine *activation, const Sums *sums) {
  const int64_t n = layer->n_inputs;
  for (int64_t c = 0; layer->moments && c < n; c++) {
    const double plain = total(sums, layer->n_threads, c), inverse = inverse_deviation(layer, c);
    const double centred = total(sums, layer->n_threads, n + c);
    layer->d_beta[c] = plain;
    layer->d_gamma[c] = centred * inverse;
    layer->d_moments[c] = -plain * activation->scale[c];
    layer->d_moments[n + c] = -0.5 * centred * activation->scale[c] * inverse * inverse;
  }
}
