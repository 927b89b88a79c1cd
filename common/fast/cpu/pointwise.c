// RMS normalisation and the SiLU gate, each in one pass over memory, with their gradients.

#include "kernels.h"

#define WORTH_THREADS 32768  // elements

float sqrtf(float);

void normalize(const float *x, const float *weight, float *y, long rows, long size, float epsilon) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
    for (long at = 0; at < rows * size; at += size) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (long i = at; i < at + size; i++) squares += x[i] * x[i];
        float scale = 1 / sqrtf(squares / size + epsilon);
#pragma omp simd
        for (long i = 0; i < size; i++) y[at + i] = x[at + i] * scale * weight[i];
    }
}

// `grad_weights` has a row for each row of x, and the caller adds them up.
void normalize_backward(
    const float *x, const float *weight, const float *grad, float *grad_x, float *grad_weights, long rows, long size,
    float epsilon
) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
    for (long at = 0; at < rows * size; at += size) {
        float squares = 0, along = 0;
#pragma omp simd reduction(+ : squares, along)
        for (long i = 0; i < size; i++) squares += x[at + i] * x[at + i], along += grad[at + i] * weight[i] * x[at + i];
        float scale = 1 / sqrtf(squares / size + epsilon), radial = along / size * scale * scale;
#pragma omp simd
        for (long i = 0; i < size; i++) {
            grad_x[at + i] = scale * (grad[at + i] * weight[i] - x[at + i] * radial);
            grad_weights[at + i] = grad[at + i] * x[at + i] * scale;
        }
    }
}

void gate(const float *gates, const float *values, float *y, long count) {
#pragma omp parallel for simd if (parallel : count > WORTH_THREADS)
    for (long i = 0; i < count; i++) y[i] = gates[i] / (1 + expf(-gates[i])) * values[i];
}

// `grad` comes in as the gradient of the result, and leaves as the result itself.
void gate_backward(
    const float *gates, const float *values, float *grad, float *grad_gates, float *grad_values, long count
) {
#pragma omp parallel for simd if (parallel : count > WORTH_THREADS)
    for (long i = 0; i < count; i++) {
        float sigmoid = 1 / (1 + expf(-gates[i])), silu = gates[i] * sigmoid;
        grad_gates[i] = grad[i] * values[i] * (sigmoid + silu * (1 - sigmoid));
        grad_values[i] = grad[i] * silu;
        grad[i] = silu * values[i];
    }
}
