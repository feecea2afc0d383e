/* The passes of a training layer, with or without a convolution.

   Each returns the bytes of scratch memory that it needs, and runs only if it is given memory. */

#include "../vectors.h"

/* The work is split by thread count alone, so a result does not depend on which thread does it. */
#define PRAGMA(text) _Pragma(#text)
#define IN_PARALLEL(n) PRAGMA(omp parallel for schedule(static) num_threads(n) if (n > 1))

#include "layer.h"

#include "products.h"
#include "transforms.h"

#include "convolution.h"

const int64_t layer_size = sizeof(Layer);

#define N_PIXELS 16 /* in a run, which keeps its factors and sums in registers */
#define N_RUNS 16   /* between two carries of the sums */

INLINE int64_t n_pixels_of(const Layer *layer) {
  return layer->n_images * layer->height * layer->width;
}

typedef enum { MEASURE, STORE, BACKWARD } Task;

INLINE void do_run(int64_t channel, int n, Task task, const Layer *layer, const Affine *affine,
                   float *out, int64_t first, int64_t end, const Sums *sums) {
  const int64_t step = layer->n_inputs, start = first * step + channel, stop = end * step;
  if (task == STORE) {
    const Lanes lanes = lanes_of(affine, channel);
    for (int64_t place = start; place < stop; place += step)
      store_some(out + place, value_at(&lanes, place, n), n);
  } else if (task == BACKWARD) {
    Backward back = begin_backward(layer, affine, channel, n);
    for (int64_t place = start; place < stop; place += step)
      pixel_backward(&back, all(0), place, n, 0);
    add_sums(sums, channel, back.first, back.second);
  } else {
    const Floats pivot = *vector_at(sums->pivot + channel);
    Floats sum = all(0), squares = all(0);
    for (int64_t place = start; place < stop; place += step) {
      const Floats distance = load_some(layer->x + place, n) - pivot;
      sum += distance;
      squares = multiply_add(distance, distance, squares);
    }
    add_sums(sums, channel, sum, squares);
  }
}

static void for_each_pixel(Task task, const Layer *layer, const Affine *affine, float *out,
                           const Sums *sums) {
  const int64_t n_pixels = n_pixels_of(layer);
  const int64_t n_threads = layer->n_threads, n_channels = layer->n_inputs;
  IN_PARALLEL(n_threads) for (int64_t thread = 0; thread < n_threads; thread++) {
    const int64_t end = n_pixels * (thread + 1) / n_threads;
    for (int64_t first = n_pixels * thread / n_threads; first < end; first += N_RUNS * N_PIXELS) {
      const int64_t stop = least(first + N_RUNS * N_PIXELS, end);
      if (task == MEASURE)
        memcpy(sums[thread].pivot, layer->x + first * n_channels, n_channels * sizeof(float));
      for (int64_t run = first; run < stop; run += N_PIXELS)
        FOR_CHANNELS(n_channels, do_run, task, layer, affine, out, run, least(run + N_PIXELS, stop),
                     sums + thread);
      if (task != STORE) carry(sums + thread, n_channels, task == MEASURE ? stop - first : 0);
    }
  }
}

/* Stores the moments of x in `y_moments`. */
int64_t measure(const Layer *layer, char *memory) {
  Arena arena = {memory};
  Sums sums[layer->n_threads];
  for (int64_t n = 0; n < layer->n_threads; n++) sums[n] = new_sums(&arena, layer->n_inputs);
  if (memory) {
    for_each_pixel(MEASURE, layer, NULL, NULL, sums);
    store_moments(layer->y_moments, sums, layer->n_threads, layer->n_inputs, n_pixels_of(layer));
  }
  return arena.n_bytes;
}

int64_t forward(const Layer *layer, char *memory) {
  Arena arena = {memory};
  Affine activation = new_affine(&arena, layer->n_inputs);
  if (layer->weight) {
    convolve(layer, 0, &arena);
  } else if (memory) {
    set_activation(&activation, layer);
    for_each_pixel(STORE, layer, &activation, layer->activation, NULL);
  }
  return arena.n_bytes;
}

int64_t backward(const Layer *layer, char *memory) {
  Arena arena = {memory};
  Affine activation = new_affine(&arena, layer->n_inputs);
  Affine gradient = new_affine(&arena, layer->n_inputs);
  Sums sums[layer->n_threads];
  for (int64_t n = 0; n < layer->n_threads; n++) sums[n] = new_sums(&arena, layer->n_inputs);
  if (layer->weight) {
    convolve(layer, 1, &arena);
  } else if (memory) {
    set_activation(&activation, layer);
    for_each_pixel(BACKWARD, layer, &activation, NULL, sums);
    store_norm_gradients(layer, &activation, sums);
  }
  if (memory && layer->owns_moments && layer->d_x) {
    set_gradient(&gradient, layer->x, layer->moments, layer->d_x, layer->d_moments, layer->n_inputs,
                 n_pixels_of(layer));
    for_each_pixel(STORE, layer, &gradient, layer->d_x, NULL);
  }
  return arena.n_bytes;
}
