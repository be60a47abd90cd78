// Three ways to lay inference BatchNorm over a launch. They are models written for bnlab, not cuDNN's code.
// x is (batch, channels, inner).

__device__ float normalise(float x, int c, const float* scale, const float* bias, const float* mean,
                           const float* var, float eps) {
    return (x - mean[c]) / sqrtf(var[c] + eps) * scale[c] + bias[c];
}

// grid = channels * inner, block = batch. A block holds 1024 threads at most.
extern "C" __global__ void batch_on_threads(const float* x, float* y, const float* scale, const float* bias,
                                            const float* mean, const float* var, float eps, int channels,
                                            int inner) {
    long long i = (long long)threadIdx.x * channels * inner + blockIdx.x;
    y[i] = normalise(x[i], blockIdx.x / inner, scale, bias, mean, var, eps);
}

// grid = (1, batch), and the threads stride over a sample. grid.y holds 65535 blocks at most.
extern "C" __global__ void batch_on_grid_y(const float* x, float* y, const float* scale, const float* bias,
                                           const float* mean, const float* var, float eps, int channels,
                                           int inner) {
    long long start = (long long)blockIdx.y * channels * inner;
    for (int j = threadIdx.x; j < channels * inner; j += blockDim.x)
        y[start + j] = normalise(x[start + j], j / inner, scale, bias, mean, var, eps);
}

// grid = batch: the design that came out of Paddle's review. grid.x holds 2^31 - 1 blocks.
extern "C" __global__ void block_per_sample(const float* x, float* y, const float* scale, const float* bias,
                                            const float* mean, const float* var, float eps, int channels,
                                            int inner) {
    long long start = (long long)blockIdx.x * channels * inner;
    for (int j = threadIdx.x; j < channels * inner; j += blockDim.x)
        y[start + j] = normalise(x[start + j], j / inner, scale, bias, mean, var, eps);
}
