// Attention over a paged KV cache. The shapes and the table are paged.py's.

#include <stdlib.h>
#include <string.h>

#pragma omp declare simd notinbranch  // glibc has a version for vectors
float expf(float) __attribute__((const));

typedef float vector __attribute__((vector_size(32), aligned(4)));  // D counts these, not floats
#define MAX_D 32

typedef struct {
    long id, position, gap, pages;
} Token;

// `places` says where each of the T visible tokens is in `keys` and `values`.
static inline __attribute__((always_inline)) void one_query(
    long D, vector *out, const vector *q, const vector *keys, const vector *values, const long *places, long T,
    float scale, float *scores
) {
    float peak = -__builtin_inff(), total = 0;
    for (long t = 0; t < T; t++) {
        const vector *key = keys + places[t];
        vector s = {0};
#pragma GCC unroll 16
        for (long d = 0; d < D; d++) s += q[d] * key[d];
        s += __builtin_shuffle(s, (int __attribute__((vector_size(32)))){4, 5, 6, 7, 0, 1, 2, 3});
        scores[t] = scale * ((s[0] + s[2]) + (s[1] + s[3]));
        if (scores[t] > peak) peak = scores[t];
    }
#pragma omp simd reduction(+ : total)
    for (long t = 0; t < T; t++) total += scores[t] = expf(scores[t] - peak);
    vector sum[MAX_D] = {0};
    for (long t = 0; t < T; t++) {
        const vector *value = values + places[t];
#pragma GCC unroll 16
        for (long d = 0; d < D; d++) sum[d] += scores[t] * value[d];
    }
#pragma GCC unroll 16
    for (long d = 0; d < D; d++) out[d] = sum[d] / total;
}

// Stores the new keys and values [R, H, D], and attends with Q queries for each key head, q [R, H, Q, D].
void attend(
    vector *out, const vector *q, const vector *k, const vector *v, vector *keys, vector *values, const long *table,
    long R, long H, long Q, long D, long page, float scale
) {
    const Token *tokens = (const Token *)table;
    for (long head = 0; head < R * H; head++) {  // all first, since a token may see another of this pass
        Token token = tokens[head / H];
        long own = token.gap + token.position;
        long place = ((table[token.pages + own / page] * H + head % H) * page + own % page) * D;
        memcpy(keys + place, k + head * D, D * sizeof(vector));
        memcpy(values + place, v + head * D, D * sizeof(vector));
    }
#pragma omp parallel for schedule(dynamic)
    for (long head = 0; head < R * H; head++) {
        Token token = tokens[head / H];
        long T = token.position + 1, *places = malloc(T * (sizeof(long) + sizeof(float)));
        const long *pages = table + token.pages;
        for (long t = 0, offset = token.gap; t < T; pages++, offset = 0)
            while (offset < page && t < T) places[t++] = ((*pages * H + head % H) * page + offset++) * D;
        float *scores = (float *)(places + T);
        for (long i = head * Q * D; i < (head + 1) * Q * D; i += D)
            // A constant for the commonest size lets the compiler keep the sums in registers.
            D == 8 ? one_query(8, out + i, q + i, keys, values, places, T, scale, scores)
                   : one_query(D, out + i, q + i, keys, values, places, T, scale, scores);
        free(places);
    }
}
