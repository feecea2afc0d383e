/* Runs programs on the sparse kernels without ONNX Runtime, for builds that Python cannot load.

   A request is five numbers: the bytes of the program, the input's images, channels, height and
   width. The program and the input follow. The answer is -1 if the program or the input is refused,
   and else whether it saturated, followed by each output's number of values and those values. */

#include <stdio.h>
#include <stdlib.h>

#include "../../models/kernels/sparse/program.h"

static void in_reverse(void *pool, void (*function)(void *, size_t), size_t n_items, void *argument) {
  while (n_items--) function(argument, n_items);
}

static void *received(Allocation **memory, int64_t n_bytes) {
  void *content = allocate(memory, n_bytes);
  if (n_bytes && !fread(content, n_bytes, 1, stdin)) exit(2);
  return content;
}

static int answer(Program *program, const int64_t *sizes, float *input, Allocation **memory) {
  if (program->n_inputs != 1 || program->values[0].is.n_channels != sizes[1]) return 0;
  Call call = {program, sizes[0], allocate(memory, (1 + program->n_steps) * sizeof(Place)),
               allocate(memory, (1 + program->n_outputs) * sizeof(float *)),
               allocate(memory, program->n_steps * sizeof(float)), in_reverse};
  int64_t *counts = allocate(memory, program->n_outputs * sizeof(int64_t));
  call.places->sizes[0] = sizes[2], call.places->sizes[1] = sizes[3], call.tensors[0] = input;
  int is_done = !plan_call(&call) && call.n_workspace_bytes < 1 << 26; /* More would take too long. */
  for (int n = 0; is_done && n < program->n_outputs; n++) {
    const Place *place = call.places + program->outputs[n];
    counts[n] = sizes[0] * program->values[program->outputs[n]].is.n_channels * place->sizes[0] * place->sizes[1];
    call.tensors[1 + n] = allocate(memory, 4 * counts[n]);
  }
  if ((is_done = is_done && !run_call(&call))) fwrite(&(int64_t){call.has_saturated}, 8, 1, stdout);
  for (int n = 0; is_done && n < program->n_outputs; n++) {
    fwrite(counts + n, 8, 1, stdout);
    fwrite(call.tensors[1 + n], 4, counts[n], stdout);
  }
  release(call.memory);
  forget_workspaces(); /* A fresh one has the exact size, so that every access beyond it shows. */
  return is_done;
}

int main(int n_arguments, char **arguments) {
  for (int64_t request[5]; fread(request, sizeof request, 1, stdin);) {
    Allocation *memory = NULL;
    const void *content = received(&memory, request[0]);
    float *input = received(&memory, 4 * request[1] * request[2] * request[3] * request[4]);
    Program *program;
    if (load_program(content, request[0], n_arguments > 1, &program) || !answer(program, request + 1, input, &memory))
      fwrite(&(int64_t){-1}, 8, 1, stdout);
    free_program(program);
    release(memory);
  }
  fputs(kernels->name, stderr);
  return 0;
}
