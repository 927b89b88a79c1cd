// Attention over a packed row of T tokens, and its gradient. Token q sees token k when k <= q < ends[k].
// There are H key heads of size D with Q queries each. Keys and values are [T, H, D], and the rest [T, H, Q, D].

#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define QUERIES 96  // about this many are taken together, with all keys that any of them sees
#define FAINT -60.0f  // a weight below e to this counts as 0, which keeps slow denormal numbers out

static void softmax(float *scores, const int *seen, const int *ends, int S, int query, float scale) {
    float peak = -__builtin_inff(), total = 0;
#pragma omp simd reduction(max : peak)
    for (int s = 0; s < S; s++) {
        scores[s] = (seen[s] <= query) & (query < ends[s]) ? scale * scores[s] : -__builtin_inff();
        peak = scores[s] > peak ? scores[s] : peak;
    }
#pragma omp simd reduction(+ : total)
    for (int s = 0; s < S; s++) {
        float z = scores[s] - peak;
        total += scores[s] = expf(z < FAINT ? FAINT : z) * (z >= FAINT);
    }
#pragma omp simd
    for (int s = 0; s < S; s++) scores[s] *= 1 / total;
}

// From the gradient of the weights to that of the scores, in place.
static void softmax_backward(float *grad, const float *weights, int S, float scale) {
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (int s = 0; s < S; s++) mean += weights[s] * grad[s];
#pragma omp simd
    for (int s = 0; s < S; s++) grad[s] = scale * weights[s] * (grad[s] - mean);
}

// Between one head's part of some tokens, which are `pitch` apart, and a dense matrix.
static void gather(float *dense, const float *head, const int *tokens, long count, long pitch, long size) {
    for (long i = 0; i < count; i++) memcpy(dense + i * size, head + tokens[i] * pitch, size * sizeof(float));
}

static void scatter_add(const float *dense, float *head, const int *tokens, long count, long pitch, long size) {
    for (long i = 0; i < count; i++)
#pragma omp simd
        for (long d = 0; d < size; d++) head[tokens[i] * pitch + d] += dense[i * size + d];
}

// Without `grad`, adds the result to `out`. With it, adds the gradients to `out`, `grad_k` and `grad_v`. A head's
// blocks are dealt into `shares`, which run in any order because each has its own `grad_k` and `grad_v`.
void attend_packed(
    const float *q, const float *k, const float *v, const long *ends, const float *grad, float *out, float *grad_k,
    float *grad_v, long T, long H, long Q, long D, long shares, float scale
) {
    long B = CEIL(QUERIES, Q), most = B * Q;
#pragma omp parallel for schedule(dynamic)
    for (long item = 0; item < H * shares; item++) {
        long share = item / H, key_head = item % H * D, head = key_head * Q, own = share * T * H * D + key_head;
        int *seen = malloc(2 * T * sizeof(int)), *seen_ends = seen + T;
        float *keys = malloc((2 * T * D + 2 * most * (D + T)) * sizeof(float)), *values = keys + T * D;
        float *queries = values + T * D, *rows = queries + most * D, *weights = rows + most * D;
        for (long first = share * B; first < T; first += shares * B) {
            long count = MIN(B, T - first), R = count * Q, S = 0;
            for (long t = 0; t < first + count; t++)
                if (ends[t] > first) seen_ends[S] = ends[t], seen[S++] = t;
            const int *block = seen + S - count;  // every token sees itself
            gather(keys, k + key_head, seen, S, H * D, D);
            gather(values, v + key_head, seen, S, H * D, D);
            gather(queries, q + head, block, count, H * Q * D, Q * D);
            multiply((Matrix){queries, D, 1}, (Matrix){keys, D, 1}, weights, S, R, D, S);
            for (long r = 0; r < R; r++) softmax(weights + r * S, seen, seen_ends, S, first + r / Q, scale);
            if (!grad) {
                multiply((Matrix){weights, S, 1}, (Matrix){values, 1, D}, rows, D, R, S, D);
            } else {  // `rows` and `values` are used again once they have served
                float *grad_scores = weights + R * S;
                gather(rows, grad + head, block, count, H * Q * D, Q * D);
                multiply((Matrix){rows, D, 1}, (Matrix){values, D, 1}, grad_scores, S, R, D, S);
                for (long r = 0; r < R; r++) softmax_backward(grad_scores + r * S, weights + r * S, S, scale);
                multiply((Matrix){weights, 1, S}, (Matrix){rows, 1, D}, values, D, S, R, D);
                scatter_add(values, grad_v + own, seen, S, H * D, D);
                multiply((Matrix){grad_scores, 1, S}, (Matrix){queries, 1, D}, values, D, S, R, D);
                scatter_add(values, grad_k + own, seen, S, H * D, D);
                multiply((Matrix){grad_scores, S, 1}, (Matrix){keys, 1, D}, rows, D, R, S, D);
            }
            scatter_add(rows, out + head, block, count, H * Q * D, Q * D);
        }
        free(seen), free(keys);
    }
}
