/* A program is a run of layers that one node of an ONNX graph computes. `program.py` writes it,
   `loading.c` reads it, `running.c` lays it out for the sizes of one call, and `kernels.c` computes.

   A value is a set of planes: one for each channel, or in eight bits for every four. A plane holds
   the pixels of a few images in order, without gaps. To a linear layer, each row is an image of one
   pixel. A layer's weights form a matrix whose columns are the pairs of a plane and a tap. */

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define TILE_BYTES 256  /* The kernels compute at most this much of a plane at a time. */
#define MOST_COLUMNS 160 /* A block has as many columns as fit the first-level cache. */
#define PART_CHANNELS 512 /* The sums of this many channels fit the second-level cache. */
#define MOVED_CHANNELS 16 /* One work item converts this many channels from or to a tensor. */
#define MOVED_PLANES 2    /* One gathers or pools this many planes. */
#define INT16_LIMIT 24576 /* A 16-bit value beyond this counts as saturated. */
#define INT16_FAINT 256   /* An input that stays below this would be lost in the rounding. */

#define EXPORTED __attribute__((visibility("default")))

enum { FLOAT, INT16, INT8 };
enum { CONVOLVE, MAX_POOL };
enum { NONZERO = 1, DISTINCT = 2 }; /* What a 16-bit input has shown. DISTINCT is more than faint. */
enum { CLAMP, LEAKY, HARD_SWISH, SILU, GELU, GELU_TANH };

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Allocations that are freed together. After a failure, `allocate` returns NULL. */
typedef struct Allocation {
  struct Allocation *previous;
  max_align_t content[];
} Allocation;

void *allocate(Allocation **last, int64_t n_bytes);
void release(Allocation *last);

/* These three are stored in the file as they are. */
typedef struct {
  int32_t n_channels;
  int32_t zero_point, lowest, highest; /* In eight bits. The limits count from the zero point. */
} ValueFields;

typedef struct {
  int32_t window, stride, dilation, before, after; /* The last two are the padding. */
} Axis;

typedef struct {
  int32_t kind, source, residual; /* Values are numbered: the inputs, and then one for each step. */
  Axis axes[2];
  int32_t rounds_up, curve;
  float low, high;                   /* They are CLAMP's limits, and `low` is LEAKY's slope. */
  float own_step, own_low, own_high; /* In eight bits, a sum is rounded before it gets a residual. */
} StepFields;

typedef struct {
  ValueFields is;
  const float *steps; /* The real size of one integer level, for each channel. */
  int32_t n_planes, slot; /* Values that are not needed at the same time share a slot. */
  int32_t is_never_negative;
} Value;

/* Four channels' nonzero weights within one block of columns. Each of the `n_entries` that follow
   has four 16-bit offsets of a column's tile, and then four weights. */
typedef struct {
  uint16_t channels[4]; /* They count from the first of their group. */
  uint16_t n_entries, is_first; /* The first record of a channel starts its sum. */
} Record;

/* What turns one channel's sum into its result. */
typedef struct {
  float bias, scale;
  int32_t start;            /* In eight bits, it takes the source's zero point out of the sum. */
  int16_t shift, low, high; /* In 16 bits, they are the bias and CLAMP's limits, in levels. */
  int16_t ratio;            /* It takes the residual's levels to this channel's. */
} Channel;

typedef struct {
  StepFields is;
  int64_t n_columns, block_size, n_blocks, group_size, n_groups;
  char *records;
  int64_t *starts; /* Where the records of each block and, within it, of each group begin. */
  Channel *channels;
} Step;

typedef struct {
  int32_t arithmetic, n_axes, n_inputs, n_outputs, n_steps, n_slots;
  int32_t element_bytes, *outputs;
  Value *values;
  Step *steps;
  Allocation *memory;
  _Atomic int n_threads, n_calls; /* ONNX Runtime does not tell its threads, so calls count them. */
} Program;

/* Where a value lies in the workspace during one call. `start` and `pitch` are bytes. */
typedef struct {
  int64_t sizes[2], start, pitch;
} Place;

/* Along one axis, a tap reads one phase of the source, shifted. The mask hides the padding. */
typedef struct {
  int64_t phase, shift;
  const char *mask;
} Tap;

/* A phase holds every `stride`th row and column of the source from an origin on, and has the size
   of the result. A layer that keeps the size has only one, which is the source itself. */
typedef struct {
  Tap *taps[2];
  int64_t *origins[2], n_phases[2];
  Place phases;
  int is_gathered;
} Reading;

/* One operation on one chunk of images, which threads share item by item. */
typedef struct Work {
  const Program *program;
  const Place *places;
  char *workspace;
  int64_t n_images, value, n_parts;
  const Step *step;
  const Reading *reading;
  float *tensor; /* It points at the chunk's first image. */
  _Atomic int *has_saturated, *shown;
} Work;

typedef void Kernel(const Work *work, int64_t item);

/* `kernels.c` is compiled once for each instruction set, and defines one of these. */
typedef struct {
  const char *name;
  int tile_bytes, byte_pairs_saturate;
  Kernel *read_tensor, *write_tensor, *gather, *max_pool, *convolve;
} Kernels;

extern const Kernels *kernels; /* The best that this processor runs. */

/* The functions below return NULL, or what went wrong. `in_float` takes 16-bit weights as floats. */
const char *load_program(const void *content, int64_t n_bytes, int in_float, Program **program);
void free_program(Program *program);

/* It calls the function for each item, on the threads of a pool. */
typedef void Share(void *pool, void (*function)(void *, size_t), size_t n_items, void *argument);

/* A call goes through `plan_call` and `run_call`, and its caller then releases its memory. */
typedef struct Call {
  Program *program;
  int64_t n_images;
  Place *places;   /* The caller sets the sizes of the inputs, and reads those of the outputs. */
  float **tensors; /* The inputs, and then the outputs. */
  float *seconds;  /* It gets the time of each step. */
  Share *share;
  void *pool;
  _Atomic int has_saturated; /* It is also set if the inputs are too faint for 16 bits. */
  /* The rest is the plan. */
  Reading *readings;
  struct Mask *masks;
  int64_t chunk_size, n_threads, n_workspace_bytes;
  _Atomic int n_active, has_failed, shown;
  Allocation *memory;
} Call;

const char *plan_call(Call *call);
const char *run_call(Call *call);
void forget_workspaces(void);
