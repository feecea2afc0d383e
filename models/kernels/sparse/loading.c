/* Reads a program from a file's bytes, none of which is trusted, and orders its weights for the
   kernels. The order does not depend on the size of an input, so no call has to repeat this. */

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "program.h"

#define FORMAT 1
#define MOST_CHANNELS (1 << 24) /* These limits keep every product of sizes within 64 bits. */
#define MOST_WINDOW (1 << 12)
#define MOST_DISTANCE (1 << 16)
#define MOST_STEPS (1 << 14)
#define MOST_GROUP_SIZE 128

#define DAMAGED "A sparse layer of this file is damaged. Export the model again."
#define NO_MEMORY "There is not enough memory for the sparse layers."
#define REQUIRE(condition) \
  if (!(condition)) return DAMAGED

void *allocate(Allocation **last, int64_t n_bytes) {
  Allocation *made = calloc(1, sizeof(Allocation) + n_bytes);
  if (!made) return NULL;
  made->previous = *last;
  *last = made;
  return made->content;
}

void release(Allocation *last) {
  for (Allocation *previous; last; last = previous) {
    previous = last->previous;
    free(last);
  }
}

void free_program(Program *program) {
  if (!program) return;
  for (int n = 0; program->steps && n < program->n_steps; n++) free(program->steps[n].records);
  release(program->memory);
  free(program);
}

typedef struct {
  const uint8_t *at, *end;
} Reader;

/* Returns NULL if the file ends before these bytes do. */
static const uint8_t *take(Reader *reader, int64_t n_bytes) {
  if (n_bytes > reader->end - reader->at) return NULL;
  return (reader->at += n_bytes) - n_bytes;
}

static int copy_from(Reader *reader, void *to, int64_t n_bytes) {
  const uint8_t *from = take(reader, n_bytes);
  return from && memcpy(to, from, n_bytes);
}

#define ELEMENT(type, array, index) \
  ({ type element_; memcpy(&element_, (array) + (index) * sizeof(type), sizeof(type)); element_; })

static int is_within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

/* Adler-32, as in RFC 1950. */
static uint32_t checksum(Reader bytes) {
  uint64_t sum = 1, total = 0;
  while (bytes.at < bytes.end) {
    for (int64_t n = smaller(bytes.end - bytes.at, 1 << 20); n; n--) total += sum += *bytes.at++;
    sum %= 65521, total %= 65521;
  }
  return total << 16 | sum;
}

static int16_t in_levels(float value) {
  return value > 32767 ? 32767 : value >= -32767 ? (int16_t)(value + copysignf(0.5f, value)) : -32767;
}

static float from_half(uint16_t half) {
  const uint32_t bits = (uint32_t)(half & 0x8000) << 16 | (half & 0x7fff) << 13;
  return ELEMENT(float, (const uint8_t *)&bits, 0) * 0x1p112f; /* The two exponents' offsets differ by 112. */
}

/* A layer's matrix as the file has it. Each channel has a bit for each column from its first on, and
   the weights of the set bits follow in order. For 16 bits they are float16, times the channel's scale.
   So they do not depend on the calibration, and the float fallback is right for any input. */
typedef struct {
  const uint8_t *scales, *first_columns, *bits, *weights;
  int64_t n_words, *cursors; /* A cursor is the number of a channel's next weight. */
  int stored_as;
} Matrix;

typedef struct {
  int channel, n_entries, first, count; /* The next record takes `count` entries from `first` on. */
  uint16_t offsets[2 * MOST_COLUMNS];
  uint32_t weights[2 * MOST_COLUMNS];
} Row;

/* Without VNNI, two neighbouring products of bytes are added in 16 bits. */
static int can_overflow(uint32_t weights) {
  int8_t w[4];
  memcpy(w, &weights, 4);
  return abs(w[0] + w[1]) > 128 || abs(w[2] + w[3]) > 128;
}

static void read_row(const Program *program, const Step *step, Matrix *matrix, int64_t channel,
                     int64_t block, Row *row) {
  const int64_t own_first = ELEMENT(int32_t, matrix->first_columns, channel);
  const int64_t start = block * step->block_size, first = greater(start - own_first, 0);
  const int64_t end = smaller(smaller(start + step->block_size, step->n_columns) - own_first, 64 * matrix->n_words);
  const Value *source = program->values + step->is.source;
  const int32_t n_taps = step->is.axes[0].window * step->is.axes[1].window;
  const float per_level = 32768 / step->channels[channel].scale;
  int n = 0;
  for (int64_t at = first; at < end; at = (at | 63) + 1) {
    uint64_t bits = ELEMENT(uint64_t, matrix->bits, channel * matrix->n_words + at / 64) >> at % 64;
    if (end - at < 64) bits &= (1ull << (end - at)) - 1;
    for (; bits; bits &= bits - 1) {
      const int64_t column = own_first + at + __builtin_ctzll(bits), number = matrix->cursors[channel]++;
      const uint16_t offset = (1 + column - start) * TILE_BYTES; /* The tile at offset 0 is zeros. */
      uint32_t weight = matrix->stored_as == INT16 ? ELEMENT(uint16_t, matrix->weights, number)
                                                   : ELEMENT(uint32_t, matrix->weights, number);
      if (matrix->stored_as == INT16) {
        const float real = from_half(weight) * ELEMENT(float, matrix->scales, channel);
        if (program->arithmetic == FLOAT) memcpy(&weight, &real, 4);
        else if (!(weight = in_levels(real * source->steps[(int32_t)column / n_taps] * per_level))) continue;
      } else if (program->arithmetic == INT8) {
        int32_t total = 0;
        for (int byte = 0; byte < 4; byte++) total += (int8_t)(weight >> 8 * byte);
        step->channels[channel].start = (uint32_t)step->channels[channel].start - total * source->is.zero_point;
        if (kernels->byte_pairs_saturate && can_overflow(weight)) {
          row->offsets[n] = offset, row->weights[n++] = weight & 0x00ff00ff;
          weight &= 0xff00ff00;
        }
      }
      row->offsets[n] = offset, row->weights[n++] = weight;
    }
  }
  row->n_entries = n;
}

/* Plain 16-bit additions are faster than saturating ones. So a record takes only as many weights as
   cannot overflow, whatever values within the limit they meet. Each product may be rounded up. After
   a ReLU, weights of opposite signs pull in opposite directions, so twice as many fit. */
static void take_entries(const Program *program, const Step *step, Row *row) {
  const int signs_count = program->values[step->is.source].is_never_negative;
  row->first += row->count;
  row->count = row->n_entries - row->first;
  for (int n = 0, reach[2] = {0}; program->arithmetic == INT16 && n < row->count; n++) {
    const int32_t weight = row->weights[row->first + n];
    if ((reach[signs_count && weight < 0] += abs(weight) * INT16_LIMIT / 32768 + 1) > 32767) row->count = n;
  }
}

static int is_longer(const void *a, const void *b) {
  const Row *first = *(Row *const *)a, *second = *(Row *const *)b;
  return first->count != second->count ? second->count - first->count : first->channel - second->channel;
}

/* The first row is the longest. The others are filled up with zeros. */
static char *write_record(char *at, Row *const rows[4], int is_first, int weight_bytes) {
  Record *record = (Record *)at;
  const int entry_bytes = 8 + 4 * weight_bytes;
  record->n_entries = rows[0]->count, record->is_first = is_first;
  at = memset(record + 1, 0, record->n_entries * entry_bytes);
  for (int r = 0; r < 4; r++) {
    record->channels[r] = rows[r]->channel;
    for (int n = 0; n < rows[r]->count; n++) {
      char *entry = at + n * entry_bytes;
      ((uint16_t *)entry)[r] = rows[r]->offsets[rows[r]->first + n];
      if (weight_bytes == 2) ((uint16_t *)(entry + 8))[r] = rows[r]->weights[rows[r]->first + n];
      else ((uint32_t *)(entry + 8))[r] = rows[r]->weights[rows[r]->first + n];
    }
  }
  return at + record->n_entries * entry_bytes;
}

/* Rows of about equal length share a record, so that little is filled up and the processor predicts
   where their loop ends. The first block has every channel, since its records start the sums. */
static const char *write_records(const Program *program, Step *step, Matrix *matrix, int64_t n_channels, Row *rows) {
  const int64_t most_bytes = step->group_size * (sizeof(Record) + 2 * MOST_COLUMNS * 6);
  int64_t size = 0, capacity = 0, *start = step->starts;
  for (int64_t block = 0; block < step->n_blocks; block++) {
    for (int64_t first = 0; first < n_channels; first += step->group_size) {
      const int n_rows = smaller(step->group_size, divided_up(n_channels - first, 4) * 4);
      Row *sorted[MOST_GROUP_SIZE];
      for (int r = 0; r < n_rows; r++) {
        sorted[r] = rows + r;
        rows[r].channel = r, rows[r].n_entries = rows[r].first = rows[r].count = 0;
        if (first + r < n_channels) read_row(program, step, matrix, first + r, block, rows + r);
      }
      for (int is_first = block == 0, is_done = 0; !is_done; is_first = 0) {
        if (size + most_bytes > capacity) {
          char *grown = realloc(step->records, capacity = 2 * capacity + most_bytes);
          if (!grown) return NO_MEMORY;
          step->records = grown;
        }
        is_done = 1;
        for (Row *row = rows; row < rows + n_rows; row++) {
          take_entries(program, step, row);
          is_done &= row->first + row->count == row->n_entries;
        }
        qsort(sorted, n_rows, sizeof *sorted, is_longer);
        for (int r = 0; r < n_rows && (is_first || sorted[r]->count); r += 4)
          size = write_record(step->records + size, sorted + r, is_first, program->element_bytes) - step->records;
      }
      *++start = size;
    }
  }
  char *shrunk = realloc(step->records, size);
  if (shrunk) step->records = shrunk;
  return NULL;
}

static int64_t columns_in_cache(void) {
  long n_bytes = 0;
#ifdef _SC_LEVEL1_DCACHE_SIZE
  n_bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE);
#endif
  return smaller(greater(n_bytes, 32768) * 3 / 4 / TILE_BYTES, MOST_COLUMNS);
}

static const char *read_layer(Program *program, Reader *reader, int stored_as, Step *step, const Value *result) {
  const int64_t n_channels = result->is.n_channels;
  const Value *residual = step->is.residual < 0 ? NULL : program->values + step->is.residual;
  int32_t n_words;
  REQUIRE(copy_from(reader, &n_words, 4) && is_within(n_words, 1, MOST_CHANNELS / 64));
  const uint8_t *biases = take(reader, 4 * n_channels);
  Matrix matrix = {.scales = take(reader, 4 * n_channels), .n_words = n_words, .stored_as = stored_as};
  matrix.first_columns = take(reader, 4 * n_channels);
  matrix.bits = take(reader, 8 * n_channels * n_words);
  REQUIRE(biases && matrix.scales && matrix.first_columns && matrix.bits);

  step->n_columns = (int64_t)program->values[step->is.source].n_planes * step->is.axes[0].window * step->is.axes[1].window;
  step->n_blocks = divided_up(step->n_columns, columns_in_cache());
  step->block_size = divided_up(step->n_columns, step->n_blocks);
  step->group_size = n_channels < 4 * MOST_GROUP_SIZE ? MOST_GROUP_SIZE / 2 : MOST_GROUP_SIZE;
  step->n_groups = divided_up(n_channels, step->group_size);
  /* A short file must not take much memory. Only a depthwise layer has far more columns than bits. */
  REQUIRE(step->n_columns <= MOST_CHANNELS && step->n_blocks * step->n_groups <= 256 * n_channels * n_words);
  step->starts = allocate(&program->memory, (step->n_blocks * step->n_groups + 1) * sizeof(int64_t));
  step->channels = allocate(&program->memory, (n_channels + 3) * sizeof(Channel));
  matrix.cursors = allocate(&program->memory, n_channels * sizeof(int64_t));
  if (!step->starts || !step->channels || !matrix.cursors) return NO_MEMORY;

  int64_t n_weights = 0;
  for (int64_t c = 0; c < n_channels; c++) {
    REQUIRE(is_within(ELEMENT(int32_t, matrix.first_columns, c), 0, step->n_columns));
    matrix.cursors[c] = n_weights;
    for (int64_t w = 0; w < n_words; w++) n_weights += __builtin_popcountll(ELEMENT(uint64_t, matrix.bits, c * n_words + w));
    Channel *channel = step->channels + c;
    channel->bias = ELEMENT(float, biases, c);
    channel->scale = stored_as == INT8 ? ELEMENT(float, matrix.scales, c) : result->steps[c];
    channel->shift = in_levels(channel->bias / result->steps[c]);
    channel->low = in_levels(step->is.low / result->steps[c]);
    channel->high = in_levels(step->is.high / result->steps[c]);
    if (residual) channel->ratio = in_levels(32768 * residual->steps[c] / result->steps[c]);
  }
  REQUIRE(matrix.weights = take(reader, n_weights * (stored_as == INT16 ? 2 : 4)));
  Row *rows = malloc(MOST_GROUP_SIZE * sizeof(Row));
  const char *error = rows ? write_records(program, step, &matrix, n_channels, rows) : NO_MEMORY;
  free(rows);
  return error;
}

static const char *read_value(Program *program, Reader *reader, Value *value) {
  const ValueFields *is = &value->is;
  REQUIRE(copy_from(reader, &value->is, sizeof *is) && is_within(is->n_channels, 1, MOST_CHANNELS));
  REQUIRE(is_within(is->zero_point, 0, 255) && is_within(is->lowest, -is->zero_point, 255));
  REQUIRE(is_within(is->highest, is->lowest, 255 - is->zero_point));
  const uint8_t *stored = take(reader, 4 * is->n_channels);
  REQUIRE(stored);
  float *steps = allocate(&program->memory, 4 * is->n_channels);
  if (!steps) return NO_MEMORY;
  value->steps = memcpy(steps, stored, 4 * is->n_channels);
  for (int c = 0; c < is->n_channels; c++) REQUIRE(steps[c] > 0 && steps[c] < INFINITY);
  value->n_planes = divided_up(is->n_channels, program->arithmetic == INT8 ? 4 : 1);
  return NULL;
}

static const char *read_step(Program *program, Reader *reader, int stored_as, int number) {
  Step *step = program->steps + number;
  const StepFields *is = &step->is;
  const int n_earlier = program->n_inputs + number;
  const Value *values = program->values, *result = values + n_earlier;
  REQUIRE(copy_from(reader, &step->is, sizeof *is) && is_within(is->kind, CONVOLVE, MAX_POOL));
  REQUIRE(is_within(is->source, 0, n_earlier - 1) && is_within(is->residual, -1, n_earlier - 1));
  REQUIRE(is_within(is->curve, CLAMP, GELU_TANH) && is_within(is->rounds_up, 0, 1));
  REQUIRE(is->residual < 0 || values[is->residual].is.n_channels == result->is.n_channels);
  for (const Axis *axis = is->axes; axis < is->axes + 2; axis++) {
    REQUIRE(is_within(axis->window, 1, MOST_WINDOW) && is_within(axis->stride, 1, MOST_DISTANCE));
    REQUIRE(is_within(axis->dilation, 1, MOST_DISTANCE));
    REQUIRE(is_within(axis->before, 0, MOST_DISTANCE) && is_within(axis->after, 0, MOST_DISTANCE));
    const int is_point = axis->window == 1 && axis->before == 0 && axis->after == 0;
    REQUIRE(is_point || axis - is->axes >= 2 - program->n_axes); /* It is an axis that tensors lack. */
  }
  program->values[n_earlier].is_never_negative = is->kind == CONVOLVE ? is->curve == CLAMP && is->low >= 0 && is->high >= 0
                                                                      : values[is->source].is_never_negative;
  if (is->kind == CONVOLVE) return read_layer(program, reader, stored_as, step, result);
  REQUIRE(is->residual < 0 && values[is->source].is.n_channels == result->is.n_channels);
  return NULL;
}

/* A result takes its residual's slot if it can, or else the first that is free. Memory that is used
   again soon stays in the cache. */
static const char *assign_slots(Program *program) {
  const int n_values = program->n_inputs + program->n_steps;
  int *last_read = allocate(&program->memory, 2 * n_values * sizeof(int)), *busy_until = last_read + n_values;
  if (!last_read) return NO_MEMORY;
  for (int n = 0; n < program->n_steps; n++) {
    last_read[program->steps[n].is.source] = last_read[program->n_inputs + n] = n;
    if (program->steps[n].is.residual >= 0) last_read[program->steps[n].is.residual] = n;
  }
  for (int n = 0; n < program->n_outputs; n++) last_read[program->outputs[n]] = program->n_steps;
  for (int v = 0; v < n_values; v++) {
    const int now = v - program->n_inputs;
    const StepFields *step = now < 0 ? NULL : &program->steps[now].is;
    int slot = 0;
    if (step && step->residual >= 0 && step->residual != step->source && last_read[step->residual] == now)
      slot = program->values[step->residual].slot;
    else
      while (slot < program->n_slots && busy_until[slot] >= now) slot++;
    program->values[v].slot = slot, busy_until[slot] = last_read[v];
    program->n_slots = greater(program->n_slots, slot + 1);
  }
  return NULL;
}

static const char *read_program(Program *program, Reader *reader, int in_float) {
  uint32_t sum;
  struct { int32_t format, arithmetic, n_axes, n_inputs, n_outputs, n_steps; } header;
  REQUIRE(copy_from(reader, &sum, 4) && sum == checksum(*reader) && copy_from(reader, &header, sizeof header));
  if (header.format != FORMAT) return "This file needs the libprunelab.so that was written with it, or a later one.";
  REQUIRE(is_within(header.arithmetic, FLOAT, INT8) && is_within(header.n_axes, 0, 2));
  REQUIRE(is_within(header.n_inputs, 1, MOST_STEPS) && is_within(header.n_outputs, 1, MOST_STEPS));
  REQUIRE(is_within(header.n_steps, 1, MOST_STEPS));
  program->arithmetic = in_float && header.arithmetic == INT16 ? FLOAT : header.arithmetic;
  program->element_bytes = program->arithmetic == INT16 ? 2 : 4;
  program->n_axes = header.n_axes, program->n_inputs = header.n_inputs;
  program->n_outputs = header.n_outputs, program->n_steps = header.n_steps;

  const int n_values = header.n_inputs + header.n_steps;
  program->outputs = allocate(&program->memory, 4 * header.n_outputs);
  program->values = allocate(&program->memory, n_values * sizeof(Value));
  program->steps = allocate(&program->memory, header.n_steps * sizeof(Step));
  if (!program->outputs || !program->values || !program->steps) return NO_MEMORY;
  REQUIRE(copy_from(reader, program->outputs, 4 * header.n_outputs));
  for (int n = 0; n < header.n_outputs; n++) REQUIRE(is_within(program->outputs[n], 0, n_values - 1));
  const char *error = NULL;
  for (int n = 0; n < n_values && !error; n++) error = read_value(program, reader, program->values + n);
  for (int n = 0; n < header.n_steps && !error; n++) error = read_step(program, reader, header.arithmetic, n);
  if (error) return error;
  REQUIRE(reader->at == reader->end);
  return assign_slots(program);
}

const char *load_program(const void *content, int64_t n_bytes, int in_float, Program **loaded) {
  Reader reader = {content, (const uint8_t *)content + n_bytes};
  Program *program = calloc(1, sizeof(Program));
  const char *error = program ? read_program(program, &reader, in_float) : NO_MEMORY;
  if (error) free_program(program);
  *loaded = error ? NULL : program;
  return error;
}
