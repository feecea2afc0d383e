/* The operations that only move values: between tensors and planes, into phases, and pooling. */

typedef int32_t Four __attribute__((vector_size(16), aligned(4), may_alias));
#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (Four){__VA_ARGS__})
#endif

/* to[j * to_stride + i] = from[i * from_stride + j], in squares that use whole cache lines. */
static void transpose(const Word *from, int64_t from_stride, Word *to, int64_t to_stride,
                      int64_t n_rows, int64_t n_columns) {
  const int64_t rows = n_rows & ~3, columns = n_columns & ~3;
  for (int64_t top = 0; top < rows; top += 16)
    for (int64_t j = 0; j < columns; j += 4)
      for (int64_t i = top; i < least(top + 16, rows); i += 4) {
        Four r[4];
        UNROLLED for (int k = 0; k < 4; k++) r[k] = *(const Four *)(from + (i + k) * from_stride + j);
        Four a = PICK(r[0], r[1], 0, 4, 1, 5), b = PICK(r[2], r[3], 0, 4, 1, 5);
        Four c = PICK(r[0], r[1], 2, 6, 3, 7), d = PICK(r[2], r[3], 2, 6, 3, 7);
        Word *corner = to + j * to_stride + i;
        *(Four *)corner = PICK(a, b, 0, 1, 4, 5);
        *(Four *)(corner + to_stride) = PICK(a, b, 2, 3, 6, 7);
        *(Four *)(corner + 2 * to_stride) = PICK(c, d, 0, 1, 4, 5);
        *(Four *)(corner + 3 * to_stride) = PICK(c, d, 2, 3, 6, 7);
      }
  for (int64_t i = 0; i < n_rows; i++)
    for (int64_t j = i < rows ? columns : 0; j < n_columns; j++)
      to[j * to_stride + i] = from[i * from_stride + j];
}

INLINE void copy_row(const Word *from, int64_t stride, Word *to, int64_t count) {
  if (stride == 1) for (int64_t i = 0; i < count; i++) to[i] = from[i];
  else if (stride == 2) for (int64_t i = 0; i < count; i++) to[i] = from[2 * i];
  else for (int64_t i = 0; i < count; i++) to[i] = from[stride * i];
}

static void clear_padding(const Buffer *buffer, const Share *share, int64_t number) {
  if (!buffer->is_padded) return;
  Word *plane = share->workspace + buffer->start + number * buffer->plane;
  int64_t count = n_vectors_in(buffer, share->n_images) * LANES + 2 * buffer->margin;
  fill(plane - buffer->margin, count, buffer->zero);
}

/* The values are on the buffer's grid already, so this only finds their codes. */
static void encode_row(const Buffer *buffer, const float *from, int64_t stride, Word *to,
                       int64_t count, int byte) {
  const float factor = 1 / buffer->step, low = buffer->lowest, high = buffer->highest;
  const float zero = (buffer->zero & 255) + 0.5f;
  for (int64_t i = 0; i < count; i++) {
    float level = from[i * stride] * factor;
    level = level > low ? (level < high ? level : high) : low;
    to[i] = (byte ? to[i] : 0) | (Word)((uint32_t)(int32_t)(level + zero) << 8 * byte);
  }
}

/* Between a tensor and planes. A map of one pixel has its images for a row. */
static void exchange(const Operation *op, const Share *share) {
  const int is_load = op->kind == LOAD;
  const Buffer *buffer = is_load ? &op->result : &op->source;
  const Tensor *tensor = share->tensors + op->tensor;
  const int is_flat = buffer->image == 1;
  const int64_t n_rows = is_flat ? 1 : share->n_images * buffer->height;
  const int64_t count = is_flat ? share->n_images : buffer->width;
  const int64_t stride = is_flat ? tensor->image : tensor->column;
  const int64_t per_word = buffer->is_integer ? 4 : 1, at_once = 16;
  FOR_OWN(item, (buffer->n_channels + at_once - 1) / at_once, share) {
    const int64_t first = item * at_once, end = least(first + at_once, buffer->n_channels);
    for (int64_t channel = first; is_load && channel < end; channel += per_word)
      clear_padding(buffer, share, channel / per_word);
    for (int64_t row = 0; row < n_rows; row++) {
      const int64_t image = row / buffer->height, y = row % buffer->height;
      float *outer = tensor->values + (share->first_image + image) * tensor->image + y * tensor->row;
      Word *inner = share->workspace + buffer->start + image * buffer->image + y * buffer->pitch;
      if (tensor->channel == 1 && !buffer->is_integer) {
        Word *planes = inner + first * buffer->plane, *pixels = (Word *)outer + first;
        if (is_load) transpose(pixels, stride, planes, buffer->plane, count, end - first);
        else transpose(planes, buffer->plane, pixels, stride, end - first, count);
        continue;
      }
      for (int64_t channel = first; channel < end; channel++) {
        float *values = outer + channel * tensor->channel;
        Word *words = inner + channel / per_word * buffer->plane;
        if (!buffer->is_integer) { /* a tensor that is written has no gaps in its rows */
          if (is_load) copy_row((Word *)values, stride, words, count);
          else if (stride == 1) copy_row(words, 1, (Word *)values, count);
          else for (int64_t i = 0; i < count; i++) ((Word *)values)[i * stride] = words[i];
        } else if (is_load) {
          encode_row(buffer, values, stride, words, count, channel % 4);
        } else {
          const int shift = channel % 4 * 8, zero = buffer->zero & 255;
          const float step = buffer->step;
          for (int64_t i = 0; i < count; i++) values[i * stride] = ((words[i] >> shift & 255) - zero) * step;
        }
      }
    }
  }
}

/* Every so many rows and columns of the source, from each of several origins. On those phases, a
   strided convolution has a stride of 1. The window is how far it reaches into them. */
static void gather(const Operation *op, const Share *share) {
  const Buffer *source = &op->source, *result = &op->result;
  const int64_t n_rows = result->height + op->window_y - 1, count = result->width + op->window_x - 1;
  FOR_OWN(item, result->n_planes, share) {
    const int64_t n_phases = result->n_planes / source->n_planes, number = item / n_phases;
    const Word *origin = op->stream + 2 * (item % n_phases);
    const int64_t step = op->stride_x, left = origin[1];
    const int64_t first = least(count, left < 0 ? (step - 1 - left) / step : 0);
    const int64_t end = most(first, least(count, (source->width - left + step - 1) / step));
    for (int64_t image = 0; image < share->n_images; image++) {
      const Word *from = share->workspace + source->start + number * source->plane + image * source->image;
      Word *to = share->workspace + result->start + item * result->plane + image * result->image;
      for (int64_t row = 0; row < n_rows; row++, to += result->pitch) {
        const int64_t y = origin[0] + row * op->stride_y;
        const int is_inside = y >= 0 && y < source->height && first < end;
        fill(to, is_inside ? first : count, result->zero);
        if (!is_inside) continue;
        copy_row(from + y * source->pitch + left + first * step, step, to + first, end - first);
        fill(to + end, count - end, result->zero);
      }
    }
  }
}

INLINE Words larger(Words a, Words b, int is_integer) {
  if (is_integer) return either((Words)((Bytes)a > (Bytes)b), a, b);
  return either(((Floats)a > (Floats)b) | ((Floats)a != (Floats)a), a, b);
}

/* The maximum over a window's rows, then over its columns at every place, and then the stride. */
INLINE void pool_planes(const Operation *op, const Share *share, const int is_integer) {
  const Buffer *source = &op->source, *result = &op->result;
  const int64_t width = source->width, span = (result->width - 1) * op->stride_x + 1;
  const int64_t length = op->left + width + span + op->window_x + LANES, window = op->window_x;
  const Word lowest = is_integer ? 0 : (Word)0xff800000; /* minus infinity */
  Word *const maxima = share->scratch, *const row = maxima + length;
  fill(row, length, lowest);
  FOR_OWN(number, result->n_planes, share) {
    clear_padding(result, share, number);
    for (int64_t image = 0; image < share->n_images; image++) {
      const Word *from = share->workspace + source->start + number * source->plane + image * source->image;
      Word *to = share->workspace + result->start + number * result->plane + image * result->image;
      for (int64_t y = 0; y < result->height; y++, to += result->pitch) {
        const int64_t top = y * op->stride_y - op->top, pitch = source->pitch;
        const int64_t first = most(top, 0), end = least(top + op->window_y, source->height);
        Word *const inside = row + op->left;
        for (int64_t x = 0; x < width; x += LANES) {
          Words best = load(from + first * pitch + x);
          for (int64_t k = first + 1; k < end; k++) best = larger(best, load(from + k * pitch + x), is_integer);
          store(inside + x, best);
        }
        store(inside + width, all_words(lowest));
        for (int64_t x = 0; x < span; x += LANES) {
          Words best = load(row + x);
          for (int64_t k = 1; k < window; k++) best = larger(best, load(row + x + k), is_integer);
          store(maxima + x, best);
        }
        copy_row(maxima, op->stride_x, to, result->width);
      }
    }
  }
}

static void max_pool(const Operation *op, const Share *share) {
  if (op->source.is_integer) pool_planes(op, share, 1);
  else pool_planes(op, share, 0);
}
