// What the C kernels share.

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))

#pragma omp declare simd notinbranch  // glibc has a version for vectors
float expf(float) __attribute__((const));

typedef struct {
    const float *data;
    long down, across;  // the strides of a row and of a column
} Matrix;

// y [m, n] = x [m, k] times the transpose of a weight [n, k], on this thread. Rows of y are `pitch` apart.
void multiply(Matrix x, Matrix weight, float *y, long pitch, long m, long k, long n);
