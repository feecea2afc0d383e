/* The entrance for a program of one layer, which `layerwise.py` calls without ONNX Runtime. */

#include "program.h"

EXPORTED const char *prunelab_load(const void *content, int64_t n_bytes, Program **program) {
  return load_program(content, n_bytes, 0, program);
}

EXPORTED void prunelab_free(Program *program) { free_program(program); }

/* Returns 0 if the output is not set, because 16 bits saturated or the size is too large. */
EXPORTED int prunelab_run_layer(Program *program, int64_t n_images, int64_t height, int64_t width,
                                float *input, float *output, float *seconds, Share *share, void *pool) {
  Place places[2] = {{{height, width}}};
  float *tensors[] = {input, output};
  Call call = {program, n_images, places, tensors, seconds, share, pool};
  const char *error = plan_call(&call) ?: run_call(&call);
  release(call.memory);
  return !error && !call.has_saturated;
}
