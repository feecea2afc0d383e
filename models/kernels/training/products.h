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

/* Adds the product of one column of `left`, whose rows are `step` apart, and one row of `right`. */
INLINE void add_outer(int n_rows, int n_columns, Floats sums[LANES][MOST_COLUMNS],
                      const float *left, int64_t step, const float *right, int64_t panel) {
  Floats row[MOST_COLUMNS];
  UNROLLED for (int j = 0; j < n_columns; j++) row[j] = *vector_at(right + j * panel);
  UNROLLED for (int i = 0; i < n_rows; i++) {
    const Floats factor = all(left[i * step]);
    UNROLLED for (int j = 0; j < n_columns; j++)
      sums[i][j] = multiply_add(factor, row[j], sums[i][j]);
  }
}

/* Rows of result = tiles * weights, which sums over `depth` channels. */
INLINE void tiles_block(int n_rows, int n_columns, int64_t row, int64_t depth, Matrix tiles,
                        Matrix weights, Matrix result) {
  Floats sums[LANES][MOST_COLUMNS];
  UNROLLED for (int i = 0; i < n_rows; i++)
    UNROLLED for (int j = 0; j < n_columns; j++) sums[i][j] = all(0);
  const float *left = tiles.start + row * TILE, *right = weights.start;
  /* Deep matrices lie beyond the cache, so each block of rows fetches a panel of later columns. */
  const int64_t ahead = depth > 64 ? (n_columns + row / n_rows % MOST_COLUMNS) * weights.panel : 0;
  for (; depth > 0; depth -= LANES, left += tiles.panel) {
    if (ahead) {
      UNROLLED for (int i = 0; i < n_rows; i++) __builtin_prefetch(left + tiles.panel + i * TILE);
      UNROLLED for (int i = 0; i < LANES * LANES; i += 16)
        __builtin_prefetch(right + ahead + i, 0, 2);
    }
    const float *const end = left + least(depth, LANES);
    for (const float *column = left; column < end; column++, right += LANES)
      add_outer(n_rows, n_columns, sums, column, TILE, right, weights.panel);
  }
  UNROLLED for (int i = 0; i < n_rows; i++)
    UNROLLED for (int j = 0; j < n_columns; j++)
      *vector_at(result.start + j * result.panel + (row + i) * TILE) = sums[i][j];
}

/* Rows of result += transposed(left) * right, which sums over `depth` tiles. */
INLINE void weights_block(int n_rows, int n_columns, int64_t row, int64_t depth, Matrix left,
                          Matrix right, Matrix result, int is_first) {
  Floats sums[LANES][MOST_COLUMNS];
  UNROLLED for (int i = 0; i < n_rows; i++)
    UNROLLED for (int j = 0; j < n_columns; j++) {
      sums[i][j] = all(0);
      __builtin_prefetch(result.start + j * result.panel + (row + i) * LANES, 1);
    }
  const float *channels = left.start + row / LANES * left.panel + row % LANES;
  for (int64_t tile = 0; tile < depth; tile++)
    add_outer(n_rows, n_columns, sums, channels + tile * TILE, 1, right.start + tile * TILE,
              right.panel);
  UNROLLED for (int i = 0; i < n_rows; i++)
    UNROLLED for (int j = 0; j < n_columns; j++) {
      Floats *place = vector_at(result.start + j * result.panel + (row + i) * LANES);
      *place = is_first ? sums[i][j] : *place + sums[i][j];
    }
}

typedef enum { TILES, FIRST_WEIGHTS, MORE_WEIGHTS } Product;

INLINE void all_rows(int n_columns, Product product, int64_t n_rows, int64_t depth, Matrix left,
                     Matrix right, Matrix result, Prefetch *prefetch) {
  /* A single column leaves registers for more rows, which hide the latency of the sums. */
  const int most = n_columns == 1 ? LANES : N_ROWS;
  for (int64_t row = 0; row < n_rows; row += most) {
    prefetch_some(prefetch);
    if (product == TILES) tiles_block(most, n_columns, row, depth, left, right, result);
    else weights_block(most, n_columns, row, depth, left, right, result, product == FIRST_WEIGHTS);
  }
}

/* The result must have room for `n_rows` rows, rounded up to a multiple of LANES. */
INLINE void multiply(Product product, int64_t n_rows, int64_t n_vectors, int64_t depth, Matrix left,
                     Matrix right, Matrix result, Prefetch *prefetch) {
  while (n_vectors > 0) {
    /* A last single column would be slower than two passes of two. */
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
