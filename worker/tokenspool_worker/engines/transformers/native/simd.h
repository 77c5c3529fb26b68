// Vectors as wide as the machine's, in the vector extensions of GCC and clang.
#pragma once
#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

// A tile is ROWS by two vectors of sums, which must all stay in registers.
#if defined(__AVX512F__)
#define LANES 16
#define ROWS 8
#elif defined(__AVX__)
#define LANES 8
#define ROWS 6
#elif defined(__aarch64__)
#define LANES 4
#define ROWS 8
#else
#define LANES 4
#define ROWS 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Calls `function` with the number of rows as a constant, so that its loops over rows unroll.
#define ROWS_CASE(n, function, ...) case n: if (n <= ROWS) function(MIN(n, ROWS), __VA_ARGS__); break;
#define WITH_ROWS(rows, ...) \
    switch (rows) { \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__) ROWS_CASE(4, __VA_ARGS__) \
        ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__) ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) \
    }

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

INLINE vec load(const void *from) { vec v; memcpy(&v, from, sizeof v); return v; }
INLINE void store(void *to, vec v) { memcpy(to, &v, sizeof v); }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec at_least(vec v, vec floor) { return pick(v < floor, floor, v); }
INLINE vec at_most(vec v, vec ceiling) { return pick(v > ceiling, ceiling, v); }

// Spelt out, because a compiler that chose for itself could round a row differently in tiles of different heights.
INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    UNROLLED for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE float sum_of(vec v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float max_of(vec v) {
    float most = v[0];
    for (int i = 1; i < LANES; i++) most = MAX(most, v[i]);
    return most;
}

// e^x = 2^n * e^r with |r| <= ln(2)/2, by Taylor's series. It is exactly 0 below float32's normal range.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f;
    vec bounded = at_most(at_least(x, splat(-87)), splat(88));
    vec shifted = multiply_add(bounded, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), bounded));
    const float terms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 720.f);
    UNROLLED for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(terms[i]));
    return pick(x < -87, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

INLINE vec load_halves(const uint16_t *from) {
    hvec halves;
    memcpy(&halves, from, sizeof halves);
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__F16C__)
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
    vec v;
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = ((const __fp16 *)from)[i];
    return v;
#else
    uvec bits = __builtin_convertvector(halves, uvec);
    return (vec)((uvec)((vec)((bits & 0x7fff) << 13) * 0x1p112f) | (bits & 0x8000) << 16);
#endif
}

// Values past float16's range become its largest.
INLINE hvec to_halves(vec v) {
    v = at_most(at_least(v, splat(-65504)), splat(65504));
#if defined(__AVX512F__)
    return (hvec)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
    return (hvec)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
    uvec bits = (uvec)(v * 0x1p-112f), size = bits & 0x7fffffff;
    return __builtin_convertvector((size + 0xfff + (size >> 13 & 1)) >> 13 | (bits >> 16 & 0x8000), hvec);
#endif
}
