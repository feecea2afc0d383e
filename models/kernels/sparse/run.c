/* Runs a list of operations on a batch, a few images at a time so that they stay in the cache. */

#include "../vectors.h"

#include "program.h"

#include "activations.h"
#include "convolve.h"
#include "moves.h"

#ifdef _OPENMP
#include <omp.h>
#define IS_THREADED 1
#else
#define IS_THREADED 0
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

/* What Python has to know of this build. */
const int64_t facts[] = {LANES, MOST_VECTORS, MOST_DENSE_VECTORS, BYTE_PAIRS_SATURATE, IS_THREADED,
                         sizeof(Operation)};

static void perform(const Operation *op, const Share *share) {
  switch (op->kind) {
  case GATHER: gather(op, share); break;
  case MAX_POOL: max_pool(op, share); break;
  case CONVOLVE: convolve(op, share); break;
  default: exchange(op, share);
  }
}

/* `memory` has `n_words` for each thread: its scratch, and then a workspace. Threads take whole
   chunks of images while there is one for each, and share each operation of the rest. */
void run(const Operation *ops, int64_t n_ops, const Tensor *tensors, int64_t n_images,
         int64_t chunk_size, Word *memory, int64_t n_words, int64_t n_scratch_words,
         int64_t n_threads) {
  const int64_t n_chunks = (n_images + chunk_size - 1) / chunk_size;
#pragma omp parallel num_threads(n_threads) if (n_threads > 1)
  {
    const int64_t thread = omp_get_thread_num(), team = omp_get_num_threads();
    const int64_t n_whole = n_chunks / team * team;
    Word *const own = memory + thread * n_words;
    for (int64_t chunk = thread; chunk < n_whole; chunk += team) {
      const int64_t first = chunk * chunk_size, count = least(chunk_size, n_images - first);
      const Share alone = {own + n_scratch_words, own, tensors, first, count, 0, 1};
      for (int64_t n = 0; n < n_ops; n++) perform(ops + n, &alone);
    }
    for (int64_t chunk = n_whole; chunk < n_chunks; chunk++) {
      const int64_t first = chunk * chunk_size, count = least(chunk_size, n_images - first);
      const Share together = {memory + n_scratch_words, own, tensors, first, count, thread, team};
      for (int64_t n = 0; n < n_ops; n++) {
#pragma omp barrier
        perform(ops + n, &together);
      }
    }
  }
}
