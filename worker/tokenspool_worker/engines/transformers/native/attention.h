// Causal attention over pages, read in place.
//
// One key head's part of a page is its keys as [head_size][page_size], then its values as [page_size][head_size], so
// that both products run along vectors. Both sizes are multiples of LANES. As in matmul.h, the batch changes no bit.
#pragma once
#include <math.h>

#include "simd.h"

#if defined(FLOAT32)
typedef float cached;
INLINE vec load_cached(const cached *from) { return load(from); }
INLINE void store_cached(cached *to, vec v) { store(to, v); }
#else
typedef uint16_t cached;
INLINE vec load_cached(const cached *from) { return load_halves(from); }
INLINE void store_cached(cached *to, vec v) { hvec halves = to_halves(v); memcpy(to, &halves, sizeof halves); }
#endif

// What one key head of one layer holds of one sequence.
typedef struct {
    cached *cache;
    const int32_t *pages;
    int page_size, head_size;
} History;

// Up to ROWS queries that share a history, in order of position.
typedef struct {
    History history;
    // Already scaled: [ROWS][head_size].
    const float *queries;
    float *outputs[ROWS];
    int positions[ROWS];
    // A query sees this many positions, its own included.
    int window;
    // Scratch, [ROWS][score_stride], with room for a sequence and two more vectors.
    float *scores;
    int64_t score_stride;
} Queries;

INLINE cached *page_at(const History *history, int position) {
    return history->cache + (int64_t)history->pages[position / history->page_size] * 2 * history->page_size * history->head_size;
}

INLINE cached *key_at(const History *history, int position) {
    return page_at(history, position) + position % history->page_size;
}

INLINE cached *value_at(const History *history, int position) {
    return page_at(history, position) + (history->page_size + position % history->page_size) * history->head_size;
}

static void remember(const History *history, int position, const float *key, const float *value) {
    cached *keys = key_at(history, position), *values = value_at(history, position);
    for (int d = 0; d < history->head_size; d += LANES) {
        cached narrow[LANES];
        store_cached(narrow, load(key + d));
        for (int i = 0; i < LANES; i++) keys[(d + i) * history->page_size] = narrow[i];
        store_cached(values + d, load(value + d));
    }
}

INLINE void score(int rows, const Queries *q, int start, int end) {
    const History *history = &q->history;
    int64_t size = history->head_size, page_size = history->page_size;
    for (int at = start; at < end; at += 2 * LANES) {
        const cached *first = key_at(history, at), *second = at + LANES < end ? key_at(history, at + LANES) : first;
        const cached *next[] = {key_at(history, MIN(at + 2 * LANES, end - 1)), key_at(history, MIN(at + 3 * LANES, end - 1))};
        vec sums[ROWS][2];
        UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
        for (int64_t d = 0; d < size; d++) {
            // The next keys, and the values that go with these ones.
            __builtin_prefetch(next[d & 1] + d * page_size, 0, 2);
            __builtin_prefetch((d & 1 ? second : first) + (size + d) * page_size, 0, 2);
            vec a = load_cached(first + d * page_size), b = load_cached(second + d * page_size);
            UNROLLED for (int r = 0; r < rows; r++) {
                vec x = splat(q->queries[r * size + d]);
                sums[r][0] = multiply_add(x, a, sums[r][0]);
                sums[r][1] = multiply_add(x, b, sums[r][1]);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            store(q->scores + r * q->score_stride + at, sums[r][0]);
            store(q->scores + r * q->score_stride + at + LANES, sums[r][1]);
        }
    }
}

// Turns one query's scores into weights, which are 0 outside [first, last], and gives their sum.
static float weigh(float *scores, int start, int end, int first, int last) {
    for (int at = start; at < first; at++) scores[at] = -INFINITY;
    for (int at = last + 1; at < end + LANES; at++) scores[at] = -INFINITY;
    vec most = splat(-INFINITY), total = splat(0);
    for (int at = start; at < end; at += LANES) most = at_least(load(scores + at), most);
    float top = max_of(most);
    for (int at = start; at < end; at += LANES) {
        vec weights = exponential(load(scores + at) - top);
        store(scores + at, weights);
        total += weights;
    }
    return sum_of(total);
}

INLINE void mix(int rows, const Queries *q, int start, int end, const float *totals) {
    const History *history = &q->history;
    int64_t size = history->head_size;
    for (int d = 0; d < size; d += 2 * LANES) {
        int other = d + LANES < size ? d + LANES : d;
        vec sums[ROWS][2];
        UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
        for (int64_t at = start; at < end;) {
            const cached *values = value_at(history, at);
            for (int64_t stop = MIN(end, at + LANES); at < stop; at++, values += size) {
                vec a = load_cached(values + d), b = load_cached(values + other);
                UNROLLED for (int r = 0; r < rows; r++) {
                    vec x = splat(q->scores[r * q->score_stride + at]);
                    sums[r][0] = multiply_add(x, a, sums[r][0]);
                    sums[r][1] = multiply_add(x, b, sums[r][1]);
                }
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            store(q->outputs[r] + d, sums[r][0] / totals[r]);
            store(q->outputs[r] + other, sums[r][1] / totals[r]);
        }
    }
}

INLINE void attend(int rows, const Queries *q) {
    int start = MAX(0, q->positions[0] + 1 - q->window) / LANES * LANES, end = q->positions[rows - 1] + 1;
    float totals[ROWS];
    score(rows, q, start, end);
    for (int r = 0; r < rows; r++)
        totals[r] = weigh(q->scores + r * q->score_stride, start, end, q->positions[r] + 1 - q->window, q->positions[r]);
    mix(rows, q, start, end, totals);
}
