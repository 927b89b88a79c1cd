// Attention for one new token a row, over the row's prompt and its own completion. The shapes are decoding.py's.

#include <stdlib.h>
#include <string.h>

#include "kernels.h"

typedef float vector __attribute__((vector_size(32), aligned(4)));  // D counts these, not floats
#define MAX_D 32

typedef struct {
    const vector *keys, *values;  // [length, D]
    long length;
} Part;

static inline __attribute__((always_inline)) void one_query(
    long D, vector *out, const vector *q, const Part parts[2], float scale, float *scores
) {
    float peak = -__builtin_inff(), total = 0, *score = scores;
    for (const Part *part = parts; part < parts + 2; part++)
        for (long t = 0; t < part->length; t++, score++) {
            vector s = {0};
#pragma GCC unroll 16
            for (long d = 0; d < D; d++) s += q[d] * part->keys[t * D + d];
            s += __builtin_shuffle(s, (int __attribute__((vector_size(32)))){4, 5, 6, 7, 0, 1, 2, 3});
            *score = scale * ((s[0] + s[2]) + (s[1] + s[3]));
            if (*score > peak) peak = *score;
        }
#pragma omp simd reduction(+ : total)
    for (long t = 0; t < score - scores; t++) total += scores[t] = expf(scores[t] - peak);
    vector sum[MAX_D] = {0};
    for (const Part *part = parts; part < parts + 2; part++)
        for (long t = 0; t < part->length; t++, scores++)
#pragma GCC unroll 16
            for (long d = 0; d < D; d++) sum[d] += *scores * part->values[t * D + d];
#pragma GCC unroll 16
    for (long d = 0; d < D; d++) out[d] = sum[d] / total;
}

// Files the new keys and values [R, H, D] at `cursor`, and attends with Q queries for each key head, q [R, H, Q, D].
void attend(
    vector *out, const vector *q, const vector *k, const vector *v, const vector *prompt_keys,
    const vector *prompt_values, vector *keys, vector *values, const long *prompts, const long *prompt_lengths,
    long R, long H, long Q, long D, long L, long T, long cursor, float scale
) {
#pragma omp parallel for schedule(dynamic)
    for (long head = 0; head < R * H; head++) {
        long early = (prompts[head / H] * H + head % H) * L * D, late = head * T * D;
        memcpy(keys + late + cursor * D, k + head * D, D * sizeof(vector));
        memcpy(values + late + cursor * D, v + head * D, D * sizeof(vector));
        Part parts[] = {
            {prompt_keys + early, prompt_values + early, prompt_lengths[head / H]},
            {keys + late, values + late, cursor + 1},
        };
        float *scores = malloc((L + T) * sizeof(float));
        for (long i = head * Q * D; i < (head + 1) * Q * D; i += D)
            // A constant for the commonest size lets the compiler keep the sums in registers.
            D == 8 ? one_query(8, out + i, q + i, parts, scale, scores)
                   : one_query(D, out + i, q + i, parts, scale, scores);
        free(scores);
    }
}
