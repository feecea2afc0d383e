/* The matrix products of Winograd's convolution: one for each of a tile's 36 positions.

   Transformed tiles lie as [vector of channels][tile][position][lane]. So the transforms read and
   write whole runs of memory, and the products reach their rows at constant offsets. */

#define N_POSITIONS 36
/* With one vector to spare, the same position of successive tiles meets every set of the cache. */
#define TILE ((N_POSITIONS + 1) * LANES)
/* The sums that stay in registers are this many rows of up to MOST_COLUMNS vectors. */
#define N_ROWS (LANES == 16 ? 8 : 4)
#define MOST_COLUMNS (LANES == 4 && N_REGISTERS == 32 ? 4 : 3)

/* Its columns lie in panels that are one vector wide and `panel` floats apart. */
typedef struct {
  float *start;
  int64_t panel;
} Matrix;

/* The runs of memory that are needed soon, in that order. They are fetched a few lines at a time
   throughout the work, since a burst would stall the core and a pause would leave the bus idle. */
typedef struct {
  const char *next[8], *end[8];
  int64_t run, n_runs, n_calls, step;
} Prefetch;

INLINE void prefetch_some(Prefetch *prefetch) {
  if (!prefetch) return;
  const int64_t run = prefetch->run;
  prefetch->n_calls++;
  if (run == prefetch->n_runs) return;
  const char *next = prefetch->next[run];
  for (const char *const end = next + prefetch->step; next < end; next += 256)
    UNROLLED for (int line = 0; line < 4; line++) __builtin_prefetch(next + 64 * line);
  prefetch->next[run] = next;
  prefetch->run += next >= prefetch->end[run];
}

/* A product with a single column would need a load for each multiply-add. So it takes its factors
   in pairs, as (a, b, a, b, ...), and two rows of weights lie as the two vectors that fit those:
   (a0, b1, a2, b3, ...) and (a1, b0, a3, b2, ...). */
typedef uint64_t Pairs __attribute__((vector_size(4 * LANES)));

INLINE Floats all_pairs(const float *pair) { return (Floats)(*(uint64_t *)pair - (Pairs){0}); }
INLINE Floats swapped(Floats v) { return (Floats)((Pairs)v << 32 | (Pairs)v >> 32); }

static void change_pairing(float *weights, int64_t n_rows, int to_pairs) {
  const Words is_even = (Words)(0xffffffffu - (Pairs){0});
  if (to_pairs && n_rows % 2) vector_at(weights)[n_rows] = all(0);
  for (Floats *row = vector_at(weights); row < vector_at(weights) + n_rows; row += 2) {
    const Words first = (Words)row[0], second = (Words)(to_pairs ? row[1] : swapped(row[1]));
    const Floats rest = (Floats)either(is_even, second, first);
    row[0] = (Floats)either(is_even, first, second);
    row[1] = to_pairs ? swapped(rest) : rest;
  }
}

/* The sums of a block of the result, which stay in registers. */
typedef Floats Registers[N_ROWS][MOST_COLUMNS];

#define FOR_SUMS(i, j, n_rows, n_columns)                                                          \
  UNROLLED for (int i = 0; i < (n_rows); i++) UNROLLED for (int j = 0; j < (n_columns); j++)

/* Adds the product of a column of `left`, whose rows are `step` apart, and a row of vectors. */
INLINE void add_outer(int n_rows, int n_columns, int is_paired, Registers sums, const float *left,
                      int64_t step, const Floats *row) {
  FOR_SUMS(i, j, n_rows, n_columns) {
    const Floats factor = is_paired ? all_pairs(left + i * step) : all(left[i * step]);
    sums[i][j] = multiply_add(factor, row[j], sums[i][j]);
  }
}

/* N_ROWS rows of result = tiles * weights, which sums over `depth` channels. */
INLINE void tiles_block(int n_columns, int64_t row, int64_t depth, Matrix tiles, Matrix weights,
                        Matrix result) {
  const int is_paired = n_columns == 1, n_sums = n_columns + is_paired, step = 1 + is_paired;
  Registers sums;
  FOR_SUMS(i, j, N_ROWS, n_sums) sums[i][j] = all(0);
  const float *left = tiles.start + row * TILE, *right = weights.start;
  /* Deep matrices lie beyond the cache, so each block of rows fetches a panel of later columns. */
  const int64_t ahead = depth > 64 ? (n_columns + row / N_ROWS % MOST_COLUMNS) * weights.panel : 0;
  for (; depth > 0; depth -= LANES, left += tiles.panel) {
    if (ahead) {
      UNROLLED for (int i = 0; i < N_ROWS; i++) __builtin_prefetch(left + tiles.panel + i * TILE);
      UNROLLED for (int i = 0; i < LANES * LANES; i += 16)
        __builtin_prefetch(right + ahead + i, 0, 2);
    }
    const float *const end = left + least(depth, LANES);
    for (const float *column = left; column < end; column += step, right += step * LANES) {
      Floats vectors[MOST_COLUMNS];
      UNROLLED for (int j = 0; j < n_sums; j++)
        vectors[j] = *vector_at(right + j * (is_paired ? LANES : weights.panel));
      add_outer(N_ROWS, n_sums, is_paired, sums, column, TILE, vectors);
    }
  }
  FOR_SUMS(i, j, N_ROWS, n_columns) {
    Floats *const place = vector_at(result.start + j * result.panel + (row + i) * TILE);
    *place = is_paired ? sums[i][0] + swapped(sums[i][1]) : sums[i][j];
  }
}

/* Rows of result += transposed(left) * right, which sums over `depth` tiles. They are N_ROWS rows,
   or LANES if they are paired. */
INLINE void weights_block(int n_columns, int64_t row, int64_t depth, Matrix left, Matrix right,
                          Matrix result, int is_first) {
  const int is_paired = n_columns == 1, n_sums = n_columns + is_paired, step = 1 + is_paired;
  const int n_rows = is_paired ? LANES / 2 : N_ROWS;
  const int64_t panel = is_paired ? LANES : result.panel;
  float *const corner = result.start + row * LANES;
  Registers sums;
  FOR_SUMS(i, j, n_rows, n_sums) {
    sums[i][j] = all(0);
    __builtin_prefetch(corner + j * panel + i * step * LANES, 1);
  }
  const float *const channels = left.start + row / LANES * left.panel + row % LANES;
  for (int64_t tile = 0; tile < depth * TILE; tile += TILE) {
    Floats vectors[MOST_COLUMNS];
    UNROLLED for (int j = 0; j < n_columns; j++)
      vectors[j] = *vector_at(right.start + tile + j * right.panel);
    if (is_paired) vectors[1] = swapped(vectors[0]);
    add_outer(n_rows, n_sums, is_paired, sums, channels + tile, step, vectors);
  }
  FOR_SUMS(i, j, n_rows, n_sums) {
    Floats *const place = vector_at(corner + j * panel + i * step * LANES);
    *place = is_first ? sums[i][j] : *place + sums[i][j];
  }
}

typedef enum { TILES, FIRST_WEIGHTS, MORE_WEIGHTS } Product;

INLINE void all_rows(int n_columns, Product product, int64_t n_rows, int64_t depth, Matrix left,
                     Matrix right, Matrix result, Prefetch *prefetch) {
  const int step = product != TILES && n_columns == 1 ? LANES : N_ROWS;
  for (int64_t row = 0; row < n_rows; row += step) {
    prefetch_some(prefetch);
    if (product == TILES) tiles_block(n_columns, row, depth, left, right, result);
    else weights_block(n_columns, row, depth, left, right, result, product == FIRST_WEIGHTS);
  }
}

/* The result must have room for `n_rows` rows, rounded up to a multiple of LANES. */
INLINE void multiply(Product product, int64_t n_rows, int64_t n_vectors, int64_t depth, Matrix left,
                     Matrix right, Matrix result, Prefetch *prefetch) {
  while (n_vectors > 0) {
    /* No single column is left over, since only a matrix of one column has paired weights. */
    const int64_t n_columns = n_vectors == MOST_COLUMNS + 1 ? 2 : least(n_vectors, MOST_COLUMNS);
    if (n_columns == 1) all_rows(1, product, n_rows, depth, left, right, result, prefetch);
    else if (n_columns == 2) all_rows(2, product, n_rows, depth, left, right, result, prefetch);
    else if (n_columns == 3) all_rows(3, product, n_rows, depth, left, right, result, prefetch);
    else all_rows(MOST_COLUMNS, product, n_rows, depth, left, right, result, prefetch);
    n_vectors -= n_columns;
    right.start += n_columns * right.panel;
    result.start += n_columns * result.panel;
  }
}
