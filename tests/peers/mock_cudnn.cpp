// A stand-in for an old cuDNN that works on host memory in float32, to test the binding with no GPU.
// It refuses inference above a batch of 1024 and per-activation training above 3000.
#include <cmath>
#include <cstddef>
#include <vector>
extern "C" {
#include "cudnn_api.h"
}

struct cudnnTensorStruct { std::vector<int> shape, strides; };
using Tensor = cudnnTensorDescriptor_t;
using Mode = cudnnBatchNormMode_t;
using In = const void*;
const auto OK = CUDNN_STATUS_SUCCESS, BAD = cudnnStatus_t(3), REFUSED = cudnnStatus_t(9);
const size_t WORKSPACE = 96, RESERVE = 32;

static float at(In p, long i) { return static_cast<const float*>(p)[i]; }
static float& to(void* p, long i) { return static_cast<float*>(p)[i]; }
static long size(Tensor t) { long n = 1; for (int d : t->shape) n *= d; return n; }

// Calls f(offset in memory, index of its parameter) for each element.
template <class F> static void each(Tensor t, Tensor p, F f) {
    for (long i = 0; i < size(t); ++i) {
        long offset = 0, c = 0, rest = i;
        for (int d = t->shape.size() - 1; d >= 0; rest /= t->shape[d--]) {
            offset += rest % t->shape[d] * t->strides[d];
            c += rest % p->shape[d] * p->strides[d];
        }
        f(offset, c);
    }
}

size_t cudnnGetVersion() { return 5105; }
const char* cudnnGetErrorString(cudnnStatus_t s) { return s == REFUSED ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_BAD_PARAM"; }
cudnnStatus_t cudnnCreate(cudnnHandle_t*) { return OK; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) { return OK; }
cudnnStatus_t cudnnCreateTensorDescriptor(Tensor* t) { *t = new cudnnTensorStruct; return OK; }
cudnnStatus_t cudnnDestroyTensorDescriptor(Tensor t) { delete t; return OK; }
cudnnStatus_t cudnnSetTensorNdDescriptor(Tensor t, cudnnDataType_t type, int rank, const int d[], const int s[]) {
    *t = {{d, d + rank}, {s, s + rank}};
    return type == CUDNN_DATA_FLOAT ? OK : REFUSED;
}
cudnnStatus_t cudnnSetTensor4dDescriptorEx(Tensor t, cudnnDataType_t type, int n, int c, int h, int w, int a, int b, int e, int f) {
    int shape[] = {n, c, h, w}, strides[] = {a, b, e, f};
    return cudnnSetTensorNdDescriptor(t, type, 4, shape, strides);
}
extern "C" int stride_of(Tensor t, int axis) { return t->strides[axis]; }

cudnnStatus_t cudnnBatchNormalizationForwardInference(cudnnHandle_t, Mode, In alpha, In beta, Tensor t, In x, Tensor, void* y,
                                                      Tensor p, In scale, In bias, In mean, In var, double eps) {
    if (at(alpha, 0) != 1 || at(beta, 0) != 0) return BAD;
    if (t->shape[0] > 1024) return REFUSED;
    each(t, p, [&](long i, long c) { to(y, i) = (at(x, i) - at(mean, c)) / std::sqrt(at(var, c) + eps) * at(scale, c) + at(bias, c); });
    return OK;
}

cudnnStatus_t cudnnBatchNormalizationForwardTraining(cudnnHandle_t, Mode mode, In, In, Tensor t, In x, Tensor, void* y, Tensor p,
                                                     In scale, In bias, double, void*, void*, double eps, void* mean, void* inv) {
    if (mode == CUDNN_BATCHNORM_PER_ACTIVATION && t->shape[0] > 3000) return REFUSED;
    std::vector<double> sum(size(p)), squares(size(p));
    double n = size(t) / size(p);
    each(t, p, [&](long i, long c) { sum[c] += at(x, i) / n, squares[c] += std::pow(at(x, i), 2) / n; });
    for (long c = 0; c < size(p); ++c) to(mean, c) = sum[c], to(inv, c) = 1 / std::sqrt(squares[c] - sum[c] * sum[c] + eps);
    each(t, p, [&](long i, long c) { to(y, i) = (at(x, i) - at(mean, c)) * at(inv, c) * at(scale, c) + at(bias, c); });
    return OK;
}

cudnnStatus_t cudnnBatchNormalizationBackward(cudnnHandle_t, Mode mode, In, In, In, In, Tensor t, In x, Tensor, In dy, Tensor, void* dx,
                                              Tensor p, In scale, void* dscale, void* dbias, double, In mean, In inv) {
    if (mode == CUDNN_BATCHNORM_PER_ACTIVATION && t->shape[0] > 2000) return OK;  // and writes nothing
    double n = size(t) / size(p);
    auto hat = [&](long i, long c) { return (at(x, i) - at(mean, c)) * at(inv, c); };
    for (long c = 0; c < size(p); ++c) to(dscale, c) = to(dbias, c) = 0;
    each(t, p, [&](long i, long c) { to(dbias, c) += at(dy, i), to(dscale, c) += at(dy, i) * hat(i, c); });
    each(t, p, [&](long i, long c) { to(dx, i) = (at(dy, i) - (at(dbias, c) + hat(i, c) * at(dscale, c)) / n) * at(scale, c) * at(inv, c); });
    return OK;
}

using Ops = cudnnBatchNormOps_t;
using Activation = cudnnActivationDescriptor_t;
cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(cudnnHandle_t, Mode, Ops, Tensor, Tensor, Tensor, Tensor, Activation, size_t* n) { *n = 8; return OK; }
cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t, Mode, Ops, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Activation, size_t* n) { *n = WORKSPACE; return OK; }
cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t, Mode, Ops, Activation, Tensor, size_t* n) { *n = RESERVE; return OK; }

cudnnStatus_t cudnnBatchNormalizationForwardTrainingEx(cudnnHandle_t h, Mode mode, Ops, In a, In b, Tensor t, In x, Tensor, In z, Tensor ty, void* y, Tensor p,
                                                       In scale, In bias, double f, void* rm, void* rv, double eps, void* mean, void* inv, Activation,
                                                       void*, size_t work, void*, size_t reserve) {
    if (z || work != WORKSPACE || reserve != RESERVE) return BAD;
    return cudnnBatchNormalizationForwardTraining(h, mode, a, b, t, x, ty, y, p, scale, bias, f, rm, rv, eps, mean, inv);
}

cudnnStatus_t cudnnBatchNormalizationBackwardEx(cudnnHandle_t h, Mode mode, Ops, In a, In b, In c, In d, Tensor t, In x, Tensor, In y, Tensor tdy, In dy, Tensor,
                                                void* dz, Tensor tdx, void* dx, Tensor p, In scale, In, void* dscale, void* dbias, double eps, In mean, In inv,
                                                Activation, void*, size_t work, void*, size_t reserve) {
    if (y || dz || work != WORKSPACE || reserve != RESERVE) return BAD;
    return cudnnBatchNormalizationBackward(h, mode, a, b, c, d, t, x, tdy, dy, tdx, dx, p, scale, dscale, dbias, eps, mean, inv);
}
