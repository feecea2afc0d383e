/* The activations other than clamping, to about seven digits. */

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

INLINE Floats activated(Floats x, const int kind, float slope) {
  switch (kind) {
  case LEAKY:
    return (Floats)either(x < 0, (Words)(x * slope), (Words)x);
  case HARD_SWISH:
    return x * clamped(x + 3, all(0), all(6)) * (1.0f / 6);
  case SILU:
    return x / (1 + exponential(-x));
  case GELU:
    return x * normal_below(x);
  default:
    return x / (1 + exponential(-1.59576912f * x * (1 + 0.044715f * x * x)));
  }
}

/* In place. All of them keep a 0, so padding stays as it is. */
static __attribute__((noinline)) void activate(Word *place, int n_vectors, int kind, float slope) {
#define CASE(kind)                                                         \
  case kind:                                                               \
    for (Word *at = place; at < place + n_vectors * LANES; at += LANES)    \
      store(at, (Words)activated((Floats)load(at), kind, slope));          \
    break;
  switch (kind) { CASE(LEAKY) CASE(HARD_SWISH) CASE(SILU) CASE(GELU) CASE(GELU_TANH) }
#undef CASE
}
