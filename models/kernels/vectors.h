/* Vectors of 32-bit words, for AVX-512, AVX2 and any other processor from one source. */

#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define X86(name) _mm512_##name
#define X86_WORDS __m512i
#define LANES 16
#define N_REGISTERS 32
#elif defined(__AVX2__)
#include <immintrin.h>
#define X86(name) _mm256_##name
#define X86_WORDS __m256i
#define LANES 8
#define N_REGISTERS 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define N_REGISTERS 32
#else
#ifndef LANES /* the tests set it, to try wide vectors on any processor */
#define LANES 4
#endif
#define N_REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef int32_t Word; /* a float, or the bytes of four channels */
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t Unsigned __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef int32_t Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE Words load(const Word *place) { return *(const Unaligned *)place; }
INLINE void store(Word *place, Words value) { *(Unaligned *)place = value; }
INLINE Words all_words(Word value) { return value - (Words){0}; }
INLINE Floats all(float value) { return value - (Floats){0}; }
INLINE Floats as_floats(Words value) { return __builtin_convertvector(value, Floats); }
INLINE Words either(Words is_first, Words first, Words second) {
  return (first & is_first) | (second & ~is_first);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef X86
  return X86(fmadd_ps)(a, b, sum); /* GCC would split it for some processors */
#else
  return a * b + sum;
#endif
}

/* NaN stays NaN, as in PyTorch. */
INLINE Floats clamped(Floats value, Floats low, Floats high) {
#ifdef X86
  return X86(min_ps)(high, X86(max_ps)(low, value));
#else
  return (Floats)either(value < low, (Words)low, either(value > high, (Words)high, (Words)value));
#endif
}

INLINE Floats at_least(Floats value, Floats low) {
#ifdef X86
  return X86(max_ps)(low, value);
#else
  return (Floats)either(value < low, (Words)low, (Words)value);
#endif
}

/* These touch only the first `n` floats, so they are safe at the end of an array. */
INLINE Floats load_some(const float *place, int n) {
  if (n == LANES) return (Floats)load((const Word *)place);
#if defined(__AVX512BW__)
  return _mm512_maskz_loadu_ps((1u << n) - 1, place);
#elif defined(X86)
  return _mm256_maskload_ps(place, (__m256i)((Words){0, 1, 2, 3, 4, 5, 6, 7} < n));
#else
  Floats value = {0};
  memcpy(&value, place, n * sizeof(float));
  return value;
#endif
}

INLINE void store_some(float *place, Floats value, int n) {
  if (n == LANES) return store((Word *)place, (Words)value);
#if defined(__AVX512BW__)
  _mm512_mask_storeu_ps(place, (1u << n) - 1, value);
#elif defined(X86)
  _mm256_maskstore_ps(place, (__m256i)((Words){0, 1, 2, 3, 4, 5, 6, 7} < n), value);
#else
  memcpy(place, &value, n * sizeof(float));
#endif
}

/* A streamed store passes the cache by, and so saves reading the line that it replaces. That pays
   only where one vector fills a line. The place must be aligned, and a fence must follow. */
#if defined(__AVX512BW__)
#define CAN_STREAM 1
#define stream_line _mm512_stream_ps
#define end_streaming _mm_sfence
#else
#define CAN_STREAM 0
#define stream_line(place, value) (void)0
#define end_streaming() (void)0
#endif

INLINE void store_or_stream(float *place, Floats value, int n, int is_streamed) {
  if (CAN_STREAM && n == LANES && is_streamed) stream_line(place, value);
  else store_some(place, value, n);
}

/* Adding this leaves the nearest integer in a float's low bits, for values below 2^22. */
#define ROUNDER 12582912.0f
INLINE Words rounded(Floats value) { return (Words)(value + ROUNDER) - (Words)all(ROUNDER); }

#if defined(X86) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
#define BYTE_PAIRS_SATURATE 1 /* so the packing never lets a pair of weights exceed 128 */
#else
#define BYTE_PAIRS_SATURATE 0
#endif

/* In each word, four unsigned inputs times four signed weights, added to the sum. */
INLINE Words dot_add(Words inputs, Words weights, Words sum) {
#if BYTE_PAIRS_SATURATE
  X86_WORDS pairs = X86(maddubs_epi16)((X86_WORDS)inputs, (X86_WORDS)weights);
  return sum + (Words)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
#elif defined(__AVX512VNNI__)
  return (Words)X86(dpbusd_epi32)((X86_WORDS)sum, (X86_WORDS)inputs, (X86_WORDS)weights);
#elif defined(__AVXVNNI__)
  return (Words)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)inputs, (__m256i)weights);
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  return (Words)vusdotq_s32((int32x4_t)sum, (uint8x16_t)inputs, (int8x16_t)weights);
#else
  UNROLLED for (int shift = 0; shift < 32; shift += 8) {
    sum += ((inputs >> shift) & 255) * ((Words)((Unsigned)weights << (24 - shift)) >> 24);
  }
  return sum;
#endif
}

/* Below, each word holds two 16-bit numbers. */
typedef int16_t Halves __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedHalves __attribute__((vector_size(4 * LANES)));

#ifdef X86
#define ON_HALVES(x86, neon, plain) return (Words)X86(x86)((X86_WORDS)a, (X86_WORDS)b)
#elif defined(__aarch64__)
#define ON_HALVES(x86, neon, plain) return (Words)neon((int16x8_t)a, (int16x8_t)b)
#else
#define ON_HALVES(x86, neon, plain)                             \
  Halves result;                                                \
  for (int i = 0; i < 2 * LANES; i++) {                         \
    const int x = ((Halves)a)[i], y = ((Halves)b)[i], z = plain; \
    result[i] = z > 32767 ? 32767 : z < -32768 ? -32768 : z;    \
  }                                                             \
  return (Words)result
#endif

INLINE Words all_halves(int16_t value) { return (Words)(value - (Halves){0}); }
INLINE Words wrapped_sum(Words a, Words b) { return (Words)((UnsignedHalves)a + (UnsignedHalves)b); }
INLINE Words high_product(Words a, Words b) { ON_HALVES(mulhrs_epi16, vqrdmulhq_s16, (x * y + 16384) >> 15); }
INLINE Words saturated_sum(Words a, Words b) { ON_HALVES(adds_epi16, vqaddq_s16, x + y); }
INLINE Words larger_halves(Words a, Words b) { ON_HALVES(max_epi16, vmaxq_s16, x > y ? x : y); }
INLINE Words smaller_halves(Words a, Words b) { ON_HALVES(min_epi16, vminq_s16, x < y ? x : y); }

INLINE Words widened(const int16_t *place) {
#if defined(__AVX512BW__)
  return (Words)_mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)place));
#elif defined(X86)
  return (Words)_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)place));
#else
  Words words;
  for (int i = 0; i < LANES; i++) words[i] = place[i];
  return words;
#endif
}

INLINE int is_any(Words flags) {
  Word any = 0;
  for (int i = 0; i < LANES; i++) any |= flags[i];
  return any != 0;
}
