/* The activations other than clamping, to about seven digits in float. */

INLINE Floats exponential(Floats x) {
  x = clamped(x, all(-87), all(88));
  Words power = rounded(x * 1.44269504f);
  Floats rest = x - as_floats(power) * 0.693359375f + as_floats(power) * 2.12194440e-4f;
  Floats series = all(1);
  UNROLLED for (int n = 7; n > 0; n--) series = multiply_add(series, rest * (1.0f / n), all(1));
  return series * (Floats)((Unsigned)(power + 127) << 23);
}

/* The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun. */
INLINE Floats normal_below(Floats x) {
  Floats z = (Floats)((Words)x & 0x7fffffff) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  Floats inner = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  Floats tail = 0.5f * t * (0.254829592f + t * (-0.284496736f + t * inner)) * exponential(-z * z);
  return (Floats)either(x < 0, (Words)tail, (Words)(1 - tail));
}

/* The polynomial is the minimax fit of the normal distribution's tail up to 4.25. Its error of 5e-5
   is less than half a 16-bit level, and it needs no division or exponential. */
INLINE Floats coarse_gelu(Floats x) {
  static const float factors[] = {5.8411253e-5f, -1.0072214e-3f, 6.4871325e-3f, -0.016695259f, -1.6982676e-3f,
                                  0.075357497f, -6.1712232e-3f, -0.39759883f, 0.49995422f};
  const Floats size = clamped((Floats)((Words)x & 0x7fffffff), all(0), all(4.25f));
  Floats tail = all(factors[0]);
  UNROLLED for (int n = 1; n < 9; n++) tail = multiply_add(tail, size, all(factors[n]));
  return at_least(x, all(0)) - size * tail;
}

INLINE Floats activated(Floats x, const int kind, float slope, const int is_int16) {
  switch (kind) {
  case LEAKY:
    return (Floats)either(x < 0, (Words)(x * slope), (Words)x);
  case HARD_SWISH:
    return x * clamped(x + 3, all(0), all(6)) * (1.0f / 6);
  case SILU:
    return x / (1 + exponential(-x));
  case GELU:
    return is_int16 ? coarse_gelu(x) : x * normal_below(x);
  default:
    return x / (1 + exponential(-1.59576912f * x * (1 + 0.044715f * x * x)));
  }
}

/* In place. A pair of 16-bit levels shares a word, and `step` is the size of a level. */
INLINE void activate_as(void *place, int n_vectors, int is_int16, float step, const int kind, float slope) {
  const float per_step = 1 / step;
  for (int v = 0; v < n_vectors; v++) {
    const Words words = vector_at(place, v);
    if (!is_int16) {
      put_vector(place, v, (Words)activated((Floats)words, kind, slope, 0));
      continue;
    }
    const Floats even = activated(as_floats((Words)((Unsigned)words << 16) >> 16) * step, kind, slope, 1);
    const Floats odd = activated(as_floats(words >> 16) * step, kind, slope, 1);
    put_vector(place, v, (rounded(even * per_step) & 0xffff) | (Words)((Unsigned)rounded(odd * per_step) << 16));
  }
}

static __attribute__((noinline)) void activate(void *place, int n_vectors, int is_int16, float step, int kind, float slope) {
#define CASE(kind) \
  case kind: return activate_as(place, n_vectors, is_int16, step, kind, slope);
  switch (kind) { CASE(LEAKY) CASE(HARD_SWISH) CASE(SILU) CASE(GELU) CASE(GELU_TANH) }
#undef CASE
}
