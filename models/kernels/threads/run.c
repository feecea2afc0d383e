/* Shares items among PyTorch's threads. The sparse library links nothing, so that it can travel, and
   borrows this function when it runs a single layer of a PyTorch model. */

#include <stddef.h>

void share(void *n_threads, void (*function)(void *, size_t), size_t n_items, void *argument) {
#pragma omp parallel for num_threads((size_t)n_threads) schedule(guided)
  for (size_t item = 0; item < n_items; item++) function(argument, item);
}
