/* A pass of a 3 x 3 convolution over a batch, a block of tiles at a time.

   A pass reads a source map and writes a sink map: the activation and y on the way forward, and
   their gradients, swapped, on the way back. */

#define LEAST_STREAMED (1 << 20)   /* floats in a map, which then outgrows the cache anyway */
#define MOST_OWN_WEIGHTS (1 << 20) /* transformed weights of which each thread reads all */

typedef struct {
  int64_t height, width, n_channels;
  int is_halved; /* A stride of 2 keeps only the even rows and columns of a full-size output. */
  int is_streamed;
} Shape;

/* What one block is worked on: its transformed sources and sinks, and the weights' gradient. */
typedef struct {
  Matrix sources, sinks;
  float *d_weights;
  Prefetch *prefetch;
} Block;

typedef struct {
  const Layer *layer;
  int is_backward;
  Shape source, sink;
  int64_t padding, n_down, n_across, n_tiles, block_size;
  Kernel kernel;
  float *weights;
  Affine values;     /* of the source */
  Affine activation; /* as the forward pass computes it */
  Affine stored;     /* the activation as the backward pass reads it */
} Pass;

typedef struct {
  int64_t image, row, column;
} Tile;

INLINE Tile tile_at(const Pass *pass, int64_t index) {
  const int64_t line = index / pass->n_across;
  return (Tile){line / pass->n_down, line % pass->n_down, index % pass->n_across};
}

INLINE void advance(const Pass *pass, Tile *tile) {
  if (++tile->column < pass->n_across) return;
  tile->column = 0;
  if (++tile->row == pass->n_down) tile->row = 0, tile->image++;
}

/* Of the `n` lines of a full-size map from `first` on: a bit for each one that the map holds, and
   the index of the first of those. */
INLINE unsigned held_lines(int64_t first, int n, int64_t size, int is_halved, int64_t *index) {
  const int64_t start = first < 0 ? 0 : first;
  const unsigned bits =
      ((1u << least(n, (size << is_halved) - first)) - 1) & ~0u << (start - first);
  *index = (start + is_halved) >> is_halved;
  return is_halved ? bits & 0x55u << (first & 1) : bits;
}

INLINE Window window_of(Shape shape, Tile tile, int n, int64_t padding) {
  int64_t top, left;
  const unsigned rows = held_lines(4 * tile.row - padding, n, shape.height, shape.is_halved, &top);
  const unsigned columns =
      held_lines(4 * tile.column - padding, n, shape.width, shape.is_halved, &left);
  const int64_t corner =
      ((tile.image * shape.height + top) * shape.width + left) * shape.n_channels;
  return (Window){corner,           shape.width * shape.n_channels, shape.n_channels, rows, columns,
                  shape.is_streamed};
}

INLINE Matrix shifted(Matrix matrix, int64_t n_floats) {
  return (Matrix){matrix.start + n_floats, matrix.panel};
}

/* The next three take the tiles from `first` to `end` of the block that begins at `origin`. */
static void read_tiles(const Pass *pass, const Block *block, int64_t origin, int64_t first,
                       int64_t end) {
  float *const kept = pass->is_backward ? NULL : pass->layer->activation;
  Tile tile = tile_at(pass, origin + first);
  for (int64_t t = first; t < end; t++, advance(pass, &tile)) {
    prefetch_some(block->prefetch);
    const Window window = window_of(pass->source, tile, 6, pass->padding);
    const Matrix out = shifted(block->sources, t * TILE);
    if (pass->values.other)
      FOR_CHANNELS(pass->source.n_channels, transform_inputs, &pass->values, 1, window, kept, out);
    else
      FOR_CHANNELS(pass->source.n_channels, transform_inputs, &pass->values, 0, window, NULL, out);
  }
}

static void read_activations(const Pass *pass, const Block *block, int64_t origin, int64_t first,
                             int64_t end) {
  Tile tile = tile_at(pass, origin + first);
  for (int64_t t = first; t < end; t++, advance(pass, &tile)) {
    prefetch_some(block->prefetch);
    const Window window = window_of(pass->sink, tile, 4, 0);
    const Matrix out = shifted(block->sinks, t * TILE);
    FOR_CHANNELS(pass->sink.n_channels, transform_activations, &pass->stored, window, out);
  }
}

static void write_tiles(const Pass *pass, const Block *block, int64_t origin, int64_t first,
                        int64_t end, const Sums *sums) {
  const Layer *const layer = pass->layer;
  const int64_t n_channels = pass->sink.n_channels;
  int64_t n_pixels = 0;
  Tile tile = tile_at(pass, origin + first);
  for (int64_t t = first; t < end; t++, advance(pass, &tile)) {
    prefetch_some(block->prefetch);
    const Window window = window_of(pass->sink, tile, 4, 0);
    const Matrix products = shifted(block->sinks, t * TILE);
    if (!pass->is_backward) {
      FOR_CHANNELS(n_channels, store_outputs, layer, window, products, sums, t == first);
      n_pixels += __builtin_popcount(window.rows) * __builtin_popcount(window.columns);
    } else if (layer->activation || layer->d_activation || layer->d_skip) {
      FOR_CHANNELS(n_channels, tile_backward, layer, &pass->activation, 0, window, products, sums);
    } else {
      FOR_CHANNELS(n_channels, tile_backward, layer, &pass->activation, 1, window, products, sums);
    }
  }
  carry(sums, n_channels, n_pixels);
}

INLINE int has_sink(const Pass *pass) { return !pass->is_backward || pass->layer->d_x; }

static void multiply_position(const Pass *pass, const Block *block, int position, int64_t n_tiles,
                              int is_first) {
  const Kernel *const kernel = &pass->kernel;
  const int64_t n_vectors = vectors_for(kernel->n_sinks), place = position * kernel->position;
  const Matrix sources = shifted(block->sources, position * LANES);
  const Matrix sinks = shifted(block->sinks, position * LANES);
  /* With a stride of 2, one row and one column of positions are zero or reach no output. */
  const int idle = pass->source.is_halved && pass->padding == 1 ? 0 : 5;
  const int is_idle = pass->layer->stride == 2 && (position / 6 == idle || position % 6 == idle);
  if (block->d_weights && (is_first || !is_idle))
    multiply(is_first ? FIRST_WEIGHTS : MORE_WEIGHTS, kernel->n_sources, n_vectors,
             is_idle ? 0 : n_tiles, sources, sinks,
             (Matrix){block->d_weights + place, kernel->panel}, block->prefetch);
  if (has_sink(pass) && (pass->is_backward || !is_idle))
    multiply(TILES, n_tiles, n_vectors, is_idle ? 0 : kernel->n_sources, sources,
             (Matrix){pass->weights + place, kernel->panel}, sinks, block->prefetch);
}

/* Tiles and pixels advance together, so a run of tiles covers about one run of a map. */
INLINE int64_t start_of(const Pass *pass, Shape shape, int64_t index, int64_t n_lines_down) {
  const Tile tile = tile_at(pass, index);
  const int64_t side = 4 >> shape.is_halved;
  const int64_t line =
      tile.image * shape.height + least(side * tile.row + n_lines_down, shape.height);
  return (line * shape.width + side * side * tile.column) * shape.n_channels;
}

static void add_run(Prefetch *prefetch, const Pass *pass, const float *map, int is_source,
                    int64_t first) {
  if (!map) return;
  const Shape shape = is_source ? pass->source : pass->sink;
  /* A source's line above a tile's own was read with the row of tiles before. */
  const int64_t start = start_of(pass, shape, first, is_source);
  const int64_t end = start_of(pass, shape, first + pass->block_size, is_source);
  prefetch->next[prefetch->n_runs] = (const char *)(map + start);
  prefetch->end[prefetch->n_runs++] = (const char *)(map + end);
  prefetch->step += (end - start) * sizeof(float);
}

/* What the block at `origin` will write, and what the next one will read, over `n_calls` calls. */
static Prefetch prefetch_for(const Pass *pass, int64_t origin, int64_t n_calls) {
  const Layer *const layer = pass->layer;
  const int64_t next = origin + pass->block_size;
  Prefetch prefetch = {.step = 0};
  if (pass->is_backward) {
    add_run(&prefetch, pass, layer->activation ? layer->x : NULL, 0, origin);
    add_run(&prefetch, pass, layer->d_activation, 0, origin);
  }
  if (!pass->sink.is_streamed) {
    add_run(&prefetch, pass, pass->is_backward ? layer->d_x : layer->y, 0, origin);
    add_run(&prefetch, pass, layer->d_skip, 0, origin);
  }
  add_run(&prefetch, pass, pass->values.x, 1, next);
  add_run(&prefetch, pass, pass->values.other, 1, next);
  if (pass->is_backward) add_run(&prefetch, pass, pass->stored.x, 0, next);
  else if (!pass->source.is_streamed) add_run(&prefetch, pass, layer->activation, 1, next);
  prefetch.step /= n_calls;
  return prefetch;
}

/* One thread takes its tiles through all steps, so that they stay in its cache. */
static void run_alone(const Pass *pass, Block *block, int64_t first, int64_t end,
                      const Sums *sums) {
  const int64_t size = pass->block_size;
  Prefetch prefetch = {.n_calls = N_POSITIONS};
  block->prefetch = &prefetch;
  for (int64_t origin = first; origin < end; origin += size) {
    const int64_t n_tiles = least(size, end - origin);
    prefetch = prefetch_for(pass, origin, prefetch.n_calls);
    read_tiles(pass, block, origin, 0, n_tiles);
    if (block->d_weights) read_activations(pass, block, origin, 0, n_tiles);
    for (int position = 0; position < N_POSITIONS; position++)
      multiply_position(pass, block, position, n_tiles, origin == first);
    if (has_sink(pass)) write_tiles(pass, block, origin, 0, n_tiles, sums);
  }
  end_streaming();
}

/* The threads share each block, so that each reads only its part of a large kernel. */
static void run_together(const Pass *pass, const Block *block, const Sums *sums) {
  const int64_t n_threads = pass->layer->n_threads;
  for (int64_t origin = 0; origin < pass->n_tiles; origin += pass->block_size) {
    const int64_t n_tiles = least(pass->block_size, pass->n_tiles - origin);
    IN_PARALLEL(n_threads) for (int64_t thread = 0; thread < n_threads; thread++) {
      const int64_t first = n_tiles * thread / n_threads, end = n_tiles * (thread + 1) / n_threads;
      read_tiles(pass, block, origin, first, end);
      if (block->d_weights) read_activations(pass, block, origin, first, end);
    }
    IN_PARALLEL(n_threads) for (int position = 0; position < N_POSITIONS; position++)
      multiply_position(pass, block, position, n_tiles, origin == 0);
    if (!has_sink(pass)) continue;
    IN_PARALLEL(n_threads) for (int64_t thread = 0; thread < n_threads; thread++) {
      const int64_t first = n_tiles * thread / n_threads, end = n_tiles * (thread + 1) / n_threads;
      write_tiles(pass, block, origin, first, end, sums + thread);
      end_streaming();
    }
  }
}

static Kernel kernel_of(const Layer *layer, int is_backward) {
  const int64_t *const step = layer->weight_strides;
  Kernel kernel = {layer->n_inputs, layer->n_outputs, 0, step[1], step[0], step[2], step[3]};
  if (is_backward)
    kernel = (Kernel){layer->n_outputs, layer->n_inputs, 2 * (step[2] + step[3]), step[0], step[1],
                      -step[2],         -step[3]};
  /* Odd numbers of vectors keep the panels and the positions in different sets of the cache. */
  kernel.panel = (padded(kernel.n_sources) + 1) * LANES;
  kernel.position = (vectors_for(kernel.n_sinks) * kernel.panel / LANES | 1) * LANES;
  return kernel;
}

static Shape shape_of(const Layer *layer, int64_t height, int64_t width, int64_t n_channels,
                      int is_halved) {
  const int is_large = layer->n_images * height * width * n_channels >= LEAST_STREAMED;
  return (Shape){height, width, n_channels, is_halved,
                 CAN_STREAM && is_large && n_channels % LANES == 0};
}

static Matrix new_tiles(Arena *arena, int64_t n_tiles, int64_t n_channels) {
  const int64_t panel = n_tiles * TILE;
  return (Matrix){take(arena, vectors_for(n_channels) * panel), panel};
}

static void convolve(const Layer *layer, int is_backward, Arena *arena) {
  const int64_t growth = 2 * layer->padding - 2, n_threads = layer->n_threads;
  const Shape x = shape_of(layer, layer->height, layer->width, layer->n_inputs, 0);
  const Shape y =
      shape_of(layer, (x.height + growth - 1) / layer->stride + 1,
               (x.width + growth - 1) / layer->stride + 1, layer->n_outputs, layer->stride == 2);
  const int64_t n_y_pixels = layer->n_images * y.height * y.width;
  Pass pass = {layer, is_backward, is_backward ? y : x, is_backward ? x : y,
               is_backward ? 2 - layer->padding : layer->padding};
  pass.n_down = ((pass.sink.height << pass.sink.is_halved) + 3) / 4;
  pass.n_across = ((pass.sink.width << pass.sink.is_halved) + 3) / 4;
  pass.n_tiles = layer->n_images * pass.n_down * pass.n_across;
  pass.kernel = kernel_of(layer, is_backward);

  const int64_t n_weights = N_POSITIONS * pass.kernel.position;
  const int64_t n_vectors = vectors_for(pass.sink.n_channels);
  const int is_shared = n_weights > MOST_OWN_WEIGHTS;
  const int64_t n_blocks = is_shared ? 1 : least(n_threads, pass.n_tiles);
  /* A larger block reads the weights less often, but pushes its own tiles out of the cache. */
  pass.block_size = is_shared ? 64 : n_weights > MOST_OWN_WEIGHTS / 4 ? 32 : 16;
  pass.weights = take(arena, n_weights);
  pass.values = new_affine(arena, pass.source.n_channels);
  pass.activation = new_affine(arena, x.n_channels);
  pass.stored = new_affine(arena, x.n_channels);
  Block blocks[n_blocks];
  float *d_weights[n_blocks];
  for (int64_t n = 0; n < n_blocks; n++) {
    blocks[n].sources = new_tiles(arena, pass.block_size, pass.source.n_channels);
    blocks[n].sinks = new_tiles(arena, pass.block_size, pass.sink.n_channels);
    /* Products of a single pass over the columns may replace their factors, which are cached. */
    if (!layer->d_weight && n_vectors <= least(MOST_COLUMNS, vectors_for(pass.source.n_channels)))
      blocks[n].sinks = blocks[n].sources;
    blocks[n].prefetch = NULL;
    blocks[n].d_weights = d_weights[n] = layer->d_weight ? take(arena, n_weights) : NULL;
  }
  Sums sums[n_threads];
  for (int64_t n = 0; n < n_threads; n++) sums[n] = new_sums(arena, pass.sink.n_channels);
  if (!arena->start) return;

  set_activation(&pass.activation, layer);
  if (is_backward) {
    set_gradient(&pass.values, layer->y, layer->y_moments, layer->d_y, layer->d_y_moments,
                 y.n_channels, n_y_pixels);
    if (layer->activation) set_identity(&pass.stored, layer->activation, x.n_channels);
    else pass.stored = pass.activation;
  } else {
    pass.values = pass.activation;
  }
  if (has_sink(&pass)) {
    IN_PARALLEL(n_threads) for (int64_t vector = 0; vector < n_vectors; vector++)
      transform_weights(&pass.kernel, vector, layer->weight, pass.weights);
  }
  if (is_shared) {
    run_together(&pass, blocks, sums);
  } else {
    IN_PARALLEL(n_threads) for (int64_t n = 0; n < n_blocks; n++)
      run_alone(&pass, blocks + n, pass.n_tiles * n / n_blocks, pass.n_tiles * (n + 1) / n_blocks,
                sums + n);
  }
  if (layer->d_weight) {
    IN_PARALLEL(n_threads) for (int64_t vector = 0; vector < n_vectors; vector++)
      store_weight_gradient(&pass.kernel, vector, d_weights, n_blocks, layer->d_weight);
  }
  if (!is_backward) store_moments(layer->y_moments, sums, n_threads, y.n_channels, n_y_pixels);
  else if (layer->d_x) store_norm_gradients(layer, &pass.activation, sums);
}
