/* Lays a program out for the sizes of one call, and runs it a few images at a time, so that their
   values stay in the cache. A plan takes microseconds, so none is kept. */

#include <stdlib.h>
#include <string.h>
#include <time.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "program.h"

#define LINE 64                 /* The bytes of a cache line, and of the widest vector. */
#define CACHED_BYTES (1 << 17)  /* A few values of this size fit the second-level cache. */
#define MOST_PIXELS (1 << 28)
#define MOST_BYTES 1e11
#define MOST_KEPT_BYTES (1 << 26) /* A larger workspace is freed, since its call outlasts the faults. */
#define MOST_THREADS 64
#define COUNT_THREADS_EVERY 256 /* calls */

#define NO_MEMORY "There is not enough memory for an input of this size."

extern const Kernels plain, avx2, avx_vnni, avx512, avx512_vnni, i8mm;
const Kernels *kernels;

/* PyTorch's variable limits the instructions, so that one setting serves both. */
__attribute__((constructor)) static void choose_kernels(void) {
  const char *limit = getenv("ATEN_CPU_CAPABILITY") ?: "";
  kernels = &plain;
  if (!strcmp(limit, "default")) return;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels = &avx2;
  if (!strcmp(limit, "avx2")) return;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    kernels = __builtin_cpu_supports("avx512vnni") ? &avx512_vnni : &avx512;
#ifndef __clang__ /* Before version 19, Clang cannot ask for this. */
  else if (__builtin_cpu_supports("avxvnni")) kernels = &avx_vnni;
#endif
#elif defined(__aarch64__) && defined(HWCAP2_I8MM)
  if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) kernels = &i8mm;
#endif
}

/* Fresh memory costs a page fault every 4 kB, so workspaces wait here for the next call. */
typedef struct {
  int64_t n_bytes;
  char content[];
} Workspace;

static Workspace *_Atomic spare[MOST_THREADS];

static Workspace *borrow_workspace(int64_t n_bytes) {
  Workspace *found = NULL;
  for (int n = 0; n < MOST_THREADS && !found; n++) found = spare[n] ? atomic_exchange(spare + n, NULL) : NULL;
  if (found && found->n_bytes >= n_bytes) return found;
  free(found);
  if ((found = calloc(1, sizeof(Workspace) + LINE + n_bytes))) found->n_bytes = n_bytes;
  return found;
}

static void return_workspace(Workspace *workspace) {
  for (int n = 0; n < MOST_THREADS && workspace && workspace->n_bytes <= MOST_KEPT_BYTES; n++)
    workspace = atomic_exchange(spare + n, workspace);
  free(workspace);
}

__attribute__((destructor)) void forget_workspaces(void) {
  for (int n = 0; n < MOST_THREADS; n++) free(atomic_exchange(spare + n, NULL));
}

static int64_t n_pixels(const Place *place) { return place->sizes[0] * place->sizes[1]; }

typedef struct Mask {
  struct Mask *previous;
  int64_t period, first, end;
  char bytes[];
} Mask;

/* In each period, the pixels from `first` to `end` are set. A tile may start anywhere in the first. */
static const char *mask_for(Call *call, int64_t period, int64_t first, int64_t end) {
  for (Mask *mask = call->masks; mask; mask = mask->previous)
    if (mask->period == period && mask->first == first && mask->end == end) return mask->bytes;
  const int64_t size = call->program->element_bytes, length = period * size + TILE_BYTES;
  Mask *mask = allocate(&call->memory, sizeof(Mask) + length);
  if (!mask) return NULL;
  *mask = (Mask){call->masks, period, first, end};
  for (int64_t at = first * size; at < length; at += period * size)
    memset(mask->bytes + at, 0xff, smaller((end - first) * size, length - at));
  return (call->masks = mask)->bytes;
}

static const char *plan_taps(Call *call, const Axis *axis, int number, const Place *source, Reading *reading) {
  const int64_t size = reading->phases.sizes[number], unit = number ? 1 : reading->phases.sizes[1];
  Tap *taps = reading->taps[number] = allocate(&call->memory, axis->window * (sizeof(Tap) + sizeof(int64_t)));
  if (!taps) return NO_MEMORY;
  int64_t *origins = reading->origins[number] = (int64_t *)(taps + axis->window), n_phases = 0;
  for (int64_t k = 0; k < axis->window; k++) {
    const int64_t at = k * axis->dilation - axis->before;
    int64_t origin = (at % axis->stride + axis->stride) % axis->stride, shift = (at - origin) / axis->stride;
    /* A shift must not reach real values beyond the phase's end. Such a tap gets its own phase. */
    if (shift > 0 && origin + size * axis->stride < source->sizes[number]) origin = at, shift = 0;
    while (taps[k].phase < n_phases && origins[taps[k].phase] != origin) taps[k].phase++;
    if (taps[k].phase == n_phases) origins[n_phases++] = origin;
    shift = greater(-size, smaller(shift, size));
    taps[k].shift = shift * unit;
    if (shift && !(taps[k].mask = mask_for(call, size * unit, greater(-shift, 0) * unit, smaller(size - shift, size) * unit)))
      return NO_MEMORY;
  }
  reading->n_phases[number] = n_phases;
  reading->is_gathered |= axis->stride > 1 || n_phases > 1 || origins[0] || size != source->sizes[number];
  return NULL;
}

static const char *plan_step(Call *call, int number) {
  const StepFields *step = &call->program->steps[number].is;
  const Place *source = call->places + step->source;
  Place *result = call->places + call->program->n_inputs + number;
  for (int a = 0; a < 2; a++) {
    const Axis *axis = step->axes + a;
    const int64_t room = source->sizes[a] + axis->before + axis->after - (axis->window - 1) * axis->dilation - 1 +
                         step->rounds_up * (axis->stride - 1);
    if (room < 0) return "The input is smaller than a layer's window.";
    const int starts_in_padding = room / axis->stride * axis->stride >= source->sizes[a] + axis->before;
    result->sizes[a] = room / axis->stride + 1 - (step->rounds_up && starts_in_padding && room >= axis->stride);
    if (step->residual >= 0 && call->places[step->residual].sizes[a] != result->sizes[a])
      return "The two terms of a sum differ in size.";
  }
  if (n_pixels(result) > MOST_PIXELS) return NO_MEMORY;
  Reading *reading = call->readings + number;
  reading->phases = *result;
  return plan_taps(call, step->axes, 0, source, reading) ?: plan_taps(call, step->axes + 1, 1, source, reading);
}

/* Chunks are equally large, and where there are several, each thread gets equally many. */
static void choose_chunks(Call *call) {
  const Program *program = call->program;
  int64_t largest = 1;
  for (int v = 0; v < program->n_inputs + program->n_steps; v++)
    largest = greater(largest, program->values[v].n_planes * n_pixels(call->places + v) * program->element_bytes);
  const int64_t unit = program->n_axes ? 1 : TILE_BYTES / program->element_bytes; /* Rows fill tiles. */
  const int64_t n_units = divided_up(call->n_images, unit);
  int64_t n_chunks = divided_up(n_units, greater(CACHED_BYTES / (largest * unit), 1));
  if (n_units >= call->n_threads && n_units > 1) n_chunks = divided_up(n_chunks, call->n_threads) * call->n_threads;
  call->chunk_size = smaller(divided_up(n_units, n_chunks) * unit, call->n_images);
}

/* A vector may overrun a plane's end. An odd number of lines spreads the planes over the cache. */
static int64_t pitch_of(const Call *call, const Place *place) {
  return ((divided_up(call->chunk_size * n_pixels(place) * call->program->element_bytes, LINE) + 1) | 1) * LINE;
}

/* The last slot takes the gathered phases. Shifted loads need a margin on both sides of the slots. */
static const char *place_values(Call *call) {
  const Program *program = call->program;
  const int n_values = program->n_inputs + program->n_steps;
  int64_t *slots = allocate(&call->memory, (program->n_slots + 1) * sizeof(int64_t)), margin = 0;
  if (!slots) return NO_MEMORY;
  for (int v = 0; v < n_values; v++) {
    const Value *value = program->values + v;
    const int64_t pitch = call->places[v].pitch = pitch_of(call, call->places + v);
    if ((double)pitch * value->n_planes > MOST_BYTES) return NO_MEMORY;
    slots[value->slot] = greater(slots[value->slot], pitch * value->n_planes);
    if (v < program->n_inputs) continue;
    const Reading *reading = call->readings + v - program->n_inputs;
    const int64_t n_planes = program->values[program->steps[v - program->n_inputs].is.source].n_planes;
    const double n_gathered = (double)reading->is_gathered * pitch * n_planes * reading->n_phases[0] * reading->n_phases[1];
    if (n_gathered > MOST_BYTES) return NO_MEMORY;
    slots[program->n_slots] = greater(slots[program->n_slots], n_gathered);
    margin = greater(margin, 2 * n_pixels(call->places + v) * program->element_bytes);
  }
  margin = divided_up(margin + TILE_BYTES, LINE) * LINE;
  int64_t end = margin;
  for (int slot = 0; slot <= program->n_slots; slot++) {
    end += slots[slot];
    slots[slot] = end - slots[slot];
  }
  call->n_workspace_bytes = end + margin;
  for (int v = 0; v < n_values; v++) call->places[v].start = slots[program->values[v].slot];
  for (int n = 0; n < program->n_steps; n++) {
    Reading *reading = call->readings + n;
    reading->phases.pitch = call->places[program->n_inputs + n].pitch;
    reading->phases.start = reading->is_gathered ? slots[program->n_slots] : call->places[program->steps[n].is.source].start;
  }
  return NULL;
}

const char *plan_call(Call *call) {
  Program *program = call->program;
  for (const Place *input = call->places; input < call->places + program->n_inputs; input++) {
    if (input->sizes[0] < 1 || input->sizes[1] < 1) return "The input is smaller than a layer's window.";
    if ((double)input->sizes[0] * input->sizes[1] > MOST_PIXELS) return NO_MEMORY;
  }
  if (!(call->readings = allocate(&call->memory, program->n_steps * sizeof(Reading)))) return NO_MEMORY;
  const char *error = NULL;
  for (int n = 0; n < program->n_steps && !error; n++) error = plan_step(call, n);
  if (error || !call->n_images) return error;
  /* Now and then the work is cut finely, which shows how many threads take part. */
  call->n_threads = program->n_calls++ % COUNT_THREADS_EVERY ? greater(program->n_threads, 1) : MOST_THREADS;
  choose_chunks(call);
  return place_values(call);
}

typedef struct {
  Call *call;
  Kernel *kernel; /* Without one, an item is a whole chunk. */
  const Work *work;
} Shared;

static void run_chunk(Call *call, int64_t chunk, int is_shared);

static void do_item(void *argument, size_t item) {
  const Shared *shared = argument;
  const int n_active = ++shared->call->n_active;
  if (n_active > shared->call->program->n_threads) shared->call->program->n_threads = n_active;
  if (shared->kernel) shared->kernel(shared->work, item);
  else run_chunk(shared->call, item, 0);
  shared->call->n_active--;
}

static void perform(Call *call, int is_shared, Kernel *kernel, const Work *work, int64_t n_items) {
  if (is_shared && n_items > 1) call->share(call->pool, do_item, n_items, &(Shared){call, kernel, work});
  else for (int64_t item = 0; item < n_items; item++) kernel(work, item);
}

/* Each part copies its tile's columns again, so there are only as many as keep all threads busy. */
static int64_t count_parts(const Step *step, int64_t n_tiles, int64_t n_threads) {
  int64_t n_parts = divided_up(step->n_groups, PART_CHANNELS / step->group_size);
  while (n_parts < step->n_groups && n_tiles * n_parts < 6 * n_threads &&
         (n_tiles * n_parts % n_threads || (n_threads > 1 && step->n_groups % n_parts)))
    n_parts++;
  return n_parts;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void exchange(Call *call, int is_shared, Work work, int tensor, int64_t first_image) {
  const Program *program = call->program;
  const int is_input = tensor < program->n_inputs;
  work.value = is_input ? tensor : program->outputs[tensor - program->n_inputs];
  const int64_t n_channels = program->values[work.value].is.n_channels;
  work.tensor = call->tensors[tensor] + first_image * n_channels * n_pixels(call->places + work.value);
  perform(call, is_shared, is_input ? kernels->read_tensor : kernels->write_tensor, &work, divided_up(n_channels, MOVED_CHANNELS));
}

static void run_chunk(Call *call, int64_t chunk, int is_shared) {
  const Program *program = call->program;
  Workspace *workspace = borrow_workspace(call->n_workspace_bytes);
  if (!workspace) {
    call->has_failed = 1;
    return;
  }
  const int64_t first_image = chunk * call->chunk_size;
  Work work = {program, call->places, workspace->content + -(uintptr_t)workspace->content % LINE,
               smaller(call->chunk_size, call->n_images - first_image), .has_saturated = &call->has_saturated, &call->shown};
  for (int n = 0; n < program->n_inputs; n++) exchange(call, is_shared, work, n, first_image);
  for (int n = 0; n < program->n_steps && !call->has_saturated; n++) {
    const double started = now();
    work.step = program->steps + n, work.reading = call->readings + n, work.value = program->n_inputs + n;
    const int64_t n_planes = program->values[work.step->is.source].n_planes;
    if (work.reading->is_gathered) perform(call, is_shared, kernels->gather, &work, divided_up(n_planes, MOVED_PLANES));
    if (work.step->is.kind == MAX_POOL) {
      perform(call, is_shared, kernels->max_pool, &work, divided_up(n_planes, MOVED_PLANES));
    } else {
      const int64_t n_tiles = divided_up(work.n_images * n_pixels(call->places + work.value) * program->element_bytes, kernels->tile_bytes);
      work.n_parts = count_parts(work.step, n_tiles, is_shared ? call->n_threads : 1);
      perform(call, is_shared, kernels->convolve, &work, n_tiles * work.n_parts);
    }
    if (chunk == 0) call->seconds[n] = (now() - started) * call->n_images / work.n_images;
  }
  for (int n = 0; n < program->n_outputs; n++) exchange(call, is_shared, work, program->n_inputs + n, first_image);
  return_workspace(workspace);
}

/* Threads take whole chunks while there is one for each, and share every operation of the rest. */
const char *run_call(Call *call) {
  if (!call->n_images) return NULL;
  const int64_t n_chunks = divided_up(call->n_images, call->chunk_size);
  const int64_t n_whole = n_chunks > 1 ? n_chunks / call->n_threads * call->n_threads : 0;
  if (n_whole) call->share(call->pool, do_item, n_whole, &(Shared){call});
  for (int64_t chunk = n_whole; chunk < n_chunks; chunk++) run_chunk(call, chunk, 1);
  if (call->shown == NONZERO) call->has_saturated = 1;
  return call->has_failed ? NO_MEMORY : NULL;
}
