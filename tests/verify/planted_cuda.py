"""Faults planted in CUDA, as edits to the starter kernels: (mode, old text, new text, launch, cause)."""

FLAT, PER_CHANNEL = "cdiv(total, 256), 256", "C, 32"
INDEX = "(long long)blockIdx.x * blockDim.x + threadIdx.x"
SHARED_SUM = """__shared__ double parts[32];
    parts[threadIdx.x] = value;
    value = 0;
    for (int i = 0; i < 32; i++) value += parts[i];
    for (int lanes = 0;"""

CUDA_FAULTS = {
    "eps_outside": ("inference", "sqrtf(var[c] + eps)", "(sqrtf(var[c]) + eps)", FLAT, "eps is outside"),
    "channel_is_fastest": ("inference", "i / inner % C", "i % C", FLAT, "channels-last"),
    "no_bounds_check": ("inference", "if (i >= total) return;", "", FLAT, "Out-of-bounds"),
    "grid_rounds_down": ("inference", "", "", "max(total / 256, 1), 256", "never written.*last size % 256"),
    "grid_is_capped": ("inference", "", "", "min(cdiv(total, 256), 8), 256", r"never written.*> 2048"),
    "batch_on_threads": ("inference", "", "", "C * inner, N", "only for N > 1024.*Illegal launch"),
    "batch_on_grid_y": (
        "inference",
        INDEX,
        "(long long)blockIdx.y * gridDim.x + blockIdx.x",
        "dim3(C * inner, N), 1",
        "only for N > 65535.*Illegal launch",
    ),
    "adds_to_its_output": ("inference", "y[i] =", "y[i] +=", FLAT, "never written"),
    "narrow_channel_index": ("inference", "const long long c", "const unsigned char c", FLAT, "wraps at 256"),
    "unbiased": (
        "train",
        "warp_sum(squares) / count",
        "warp_sum(squares) / (count - 1)",
        PER_CHANNEL,
        "n - 1",
    ),
    "short_shuffle": ("train", "lanes = 16", "lanes = 8", PER_CHANNEL, "a shuffle step is missing"),
    "two_warps": ("train", "", "", "C, 64", "warps of a block are never combined"),
    "no_stride_loop": ("train", "k += blockDim.x) s", "k += count) s", PER_CHANNEL, "first 32 values"),
    "missing_barrier": ("train", "for (int lanes = 16;", SHARED_SUM, PER_CHANNEL, "Race"),
    "one_pass": (
        "train",
        "warp_sum(squares) / count",
        "(float)(warp_sum(squares) / count + m * m) - (float)(m * m)",
        PER_CHANNEL,
        "cancellation",
    ),
    "no_variance_term": ("backward", "sum + x_hat * products", "sum", PER_CHANNEL, "lacks the variance term"),
}
