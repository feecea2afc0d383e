/* Runs one call of the training kernels, for builds that Python cannot load.

   The input is the kernel's number, a Layer, and then each array as the place of its pointer in the
   Layer, its size and its bytes. The output is the arrays' bytes after the call. */

#include <stdio.h>
#include <stdlib.h>

#include "../../models/kernels/training/run.c"

static void *exactly(int64_t n_bytes) {
  void *memory;
  if (posix_memalign(&memory, 64, n_bytes)) exit(2);
  return memset(memory, 0xff, n_bytes); /* These are NaNs, so reading unset memory shows. */
}

int main(void) {
  int64_t (*const kernels[])(const Layer *, char *) = {measure, forward, backward};
  int64_t number, header[2], sizes[32], n_arrays = 0;
  void *arrays[32];
  Layer layer;
  if (!fread(&number, 8, 1, stdin) || !fread(&layer, sizeof layer, 1, stdin)) return 2;
  for (; fread(header, 8, 2, stdin); n_arrays++) {
    arrays[n_arrays] = exactly(sizes[n_arrays] = header[1]);
    if (!fread(arrays[n_arrays], header[1], 1, stdin)) return 2;
    memcpy((char *)&layer + header[0], arrays + n_arrays, sizeof(void *));
  }
  kernels[number](&layer, exactly(kernels[number](&layer, NULL)));
  for (int n = 0; n < n_arrays; n++) fwrite(arrays[n], sizes[n], 1, stdout);
  return 0;
}
