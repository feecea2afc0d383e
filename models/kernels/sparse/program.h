/* What Python hands over. `native.py` declares the same structures. */

/* Planes of words. In each, the images lie one below the other, and `pitch` and `image` leave gaps
   that serve as the padding of the rows and images on both sides. */
typedef struct {
  int64_t start; /* of the first plane's first pixel, in the workspace */
  int64_t n_planes, plane, height, width, pitch, image;
  int64_t margin;       /* padding before the first pixel and after the last */
  int64_t is_padded;    /* whether anything reads the padding, which then has to hold `zero` */
  int64_t zero;         /* the word that stands for 0 */
  int64_t is_integer;   /* then a word holds four channels, as codes of this grid: */
  int64_t n_channels, lowest, highest; /* the limits count from the zero point */
  double step;
} Buffer;

/* A tensor of PyTorch's, with its strides in floats. */
typedef struct {
  float *values;
  int64_t image, channel, row, column;
} Tensor;

enum { LOAD, STORE, GATHER, MAX_POOL, CONVOLVE };
enum { CLAMP, LEAKY, HARD_SWISH, SILU, GELU, GELU_TANH };

/* A stream is a run of records. Each has a header of two words, which are an output channel with
   these flags and a number of entries. An entry is the offset of an input in bytes, and a word of
   weights for each of the record's channels. */
enum { IS_FIRST = 1 << 29, IS_LAST = 1 << 30, CHANNEL = IS_FIRST - 1 };

/* The output channels whose sums one thread keeps at a time. */
typedef struct {
  int64_t first_word, end_word, first_channel, end_channel;
} Part;

typedef struct {
  int64_t kind;
  Buffer source, result, residual; /* without a residual, it has no planes */
  int64_t tensor;                  /* LOAD and STORE: its number */
  /* GATHER and MAX_POOL. A window starts at -top and -left. */
  int64_t stride_y, stride_x, window_y, window_x, top, left;
  const Word *stream; /* GATHER: where each phase starts, as pairs of row and column */
  const Part *parts;
  int64_t n_parts, n_rows, n_vectors; /* channels in a record, and the most vectors in a tile */
  const Word *mask;                   /* -1 at the result's pixels, and 0 in its gaps */
  const Word *bias;
  int64_t activation;
  double low, high; /* CLAMP's limits; `low` is LEAKY's slope. Integers count them in steps. */
  /* For integers. A sum times its scale, plus its shift, is rounded to a grid with these limits.
     With a residual, both are then scaled to the result's grid. */
  const float *scales, *shifts;
  double own_low, own_high, own_scale, residual_scale;
} Operation;

/* What one thread works on. */
typedef struct {
  Word *workspace, *scratch;
  const Tensor *tensors;
  int64_t first_image, n_images;
  int64_t thread, n_threads;
} Share;

INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

#define FOR_OWN(index, count, share)                                       \
  for (int64_t index = (count) * (share)->thread / (share)->n_threads,     \
               end_ = (count) * ((share)->thread + 1) / (share)->n_threads; \
       index < end_; index++)

/* The vectors from the first image's first pixel to the last image's last. */
INLINE int64_t n_vectors_in(const Buffer *buffer, int64_t n_images) {
  return ((n_images - 1) * buffer->image + buffer->height * buffer->pitch + LANES - 1) / LANES;
}

INLINE void fill(Word *place, int64_t count, Word value) {
  for (int64_t i = 0; i < count; i++) place[i] = value;
}
