{% import "model/parts.j2" as parts with context %}
{% import "model/windows.j2" as windows with context %}
{% set taps, positions = ("taps_$", "P@") if transposed else ("K@", "O@") %}
// {{ "Transposed convolution" if transposed else "Convolution" }} as an implicit GEMM: y (filters x pixels) = weights (filters x terms) @ patches (terms x pixels).
// A term is a channel and a tap of the window. The patches (im2col) are never stored: each slice is gathered from x.
// x is (N, groups * J, {{ axes.join("@") }}), the weights are ({{ "groups * J, F" if transposed else "M, J" }}, {{ axes.join("K@") }}), and y is (N, M, {{ axes.join("O@") }}), where M = groups * F.
{% if split %}
// Split-K: the blocks along blockIdx.y each sum a part of the terms, and the next kernel adds the parts.
{% endif %}
{{ windows.fused() }}{{ parts.opening(blocks) }}
  using Index = {{ Index }};  // within one plane or one filter
  constexpr int FILTERS = {{ filters }}, PIXELS = {{ pixels }}, DEPTH = 16;  // a block's tile, and the terms in a slice
  constexpr int ROWS = FILTERS / 8, COLUMNS = PIXELS / 32;  // a thread's register tile: 8 warps of 32 lanes
  struct alignas(16) Term { Index channel, {{ axes.join("$") }}{{ ", weight" if transposed }}; };
  __shared__ Term run_terms[PRODUCT_RUN];
  __shared__ __align__(16) Real weight_slice[DEPTH][FILTERS + 16 / sizeof(Real)];  // padded against bank conflicts
  __shared__ Real x_slice[DEPTH][PIXELS];
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;

  // 1. Find the block's tile. Pixels are numbered through the whole batch.
{% if transposed %}
  // Input i adds to output i * stride + tap * dilation - pad. So the outputs at one place within a stride, a phase,
  // get only every period-th tap. Each phase is a small ordinary convolution, with no inserted zeros.
  const Index {{ axes.unflat("phase_$", "blockIdx.z", "stride_$") }};
{{ windows.first_taps("phase_$") }}  const Index {{ axes.join("taps_$ = ceil_div(K@ - first_$, period_$)") }};
  const Index {{ axes.join("P@ = ceil_div(O@, stride_$)") }};
{% endif %}
  const long long plane = {{ axes.join(positions, " * ") }}, pixels = N * plane, filter_tiles = ceil_div(F, FILTERS);
  const long long first_filter = blockIdx.x % filter_tiles * FILTERS, group = blockIdx.x / filter_tiles % groups;
  const long long first_pixel = blockIdx.x / filter_tiles / groups * PIXELS;
  const Index taps = {{ axes.join(taps, " * ") }}, terms = J * taps;
{% if split %}
  const Index share = ceil_div(terms, DEPTH * gridDim.y) * DEPTH;
  const Index begin = blockIdx.y * share, end = smaller(begin + share, terms);
{% else %}
  const Index begin = 0, end = terms;
{% endif %}

  // 2. Each thread gathers for one pixel: find the corner of its window. Past the end, the last pixel repeats.
  const long long pixel = smaller(first_pixel + thread % PIXELS, pixels - 1);
  [[maybe_unused]] const long long batch = pixel / plane;
  const Index place = pixel % plane;
{% if transposed %}
  const Index {{ axes.unflat("corner_$", "place", "P@") }};
{% else %}
  const Index {{ axes.unflat("o$", "place", "Index(O@)") }};
  const Index {{ axes.join("corner_$ = o$ * stride_$ - pad_$") }};
{% endif %}

  Real sums[ROWS][COLUMNS] = {}, totals[ROWS][COLUMNS] = {};
  for (Index run = begin; run < end; run += PRODUCT_RUN) {
    // 3. Each thread looks up one term of this run, so that the loop below needs no division.
    static_assert(PRODUCT_RUN == {{ threads }}, "one term for each thread");
    const Index number = smaller(run + thread, end - 1), channel = group * J + number / taps, tap = number % taps;
{% if transposed %}
    const Index {{ axes.unflat("nth_$", "tap", "taps_$") }};
    const Index {{ axes.join("k$ = first_$ + nth_$ * period_$") }};
    run_terms[thread] = {
        channel, {{ axes.join("Index((phase_$ + pad_$ - k$ * dilation_$) / stride_$)", ",\n        ") }},
        Index(channel * F * {{ axes.join("K@", " * ") }} + {{ axes.flat("k$", "K@") }})};
{% else %}
    const Index {{ axes.unflat("k$", "tap", "Index(K@)") }};
    run_terms[thread] = {channel, {{ axes.join("Index(k$ * dilation_$)") }}};
{% endif %}
    __syncthreads();
    const int length = smaller(end - run, PRODUCT_RUN);
    for (int front = 0; front < length; front += DEPTH) {
      // 4. Load a slice of the weights. Eight neighbouring threads take neighbouring terms of one filter.
#pragma unroll
      for (int step = 0; step < FILTERS / 16; ++step) {
        const int k = thread % 8 + thread / 128 * 8, f = thread / 8 % 16 + step * 16;
        const Index filter = smaller(first_filter + f, F - 1);
{% if transposed %}
        const Index at = run_terms[front + k].weight + filter * Index({{ axes.join("K@", " * ") }});
{% else %}
        const Index at = Index(group * F + filter) * terms + run + front + k;
{% endif %}
        weight_slice[k][f] = front + k < length ? widen(weights[at]) : 0;
      }
      // 5. Gather a slice of the patches. Neighbouring threads take neighbouring pixels, so the loads coalesce.
#pragma unroll
      for (int step = 0; step < DEPTH * PIXELS / {{ threads }}; ++step) {
        const int k = thread / PIXELS + step * ({{ threads }} / PIXELS);
        const Term shift = run_terms[front + k];
        const Index {{ axes.join("$ = corner_$ + shift.$") }};
{{ windows.read("shift.channel", 8, "front + k < length && ") }}
        x_slice[k][thread % PIXELS] = inside ? v : 0;
      }
      __syncthreads();
      // 6. Multiply the slices, as outer products. A warp shares its filters, and its lanes have a bank each.
#pragma unroll
      for (int k = 0; k < DEPTH; ++k)
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
#pragma unroll
          for (int c = 0; c < COLUMNS; ++c) sums[r][c] += weight_slice[k][warp * ROWS + r] * x_slice[k][c * 32 + lane];
      __syncthreads();
    }
    // 7. Move the run's sums into the totals, so that a long sum's rounding doesn't build up.
    if (run + length == end) break;
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) carry(totals[r][c], sums[r][c]);
  }

  // 8. {{ "Store this part of each sum" if split else "Finish each sum in its register, and store it" }}. A warp writes 32 neighbouring pixels.
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) {
    const long long result = first_pixel + c * 32 + lane, batch = result / plane;
{% if transposed %}
    const Index within = result % plane, {{ axes.unflat("p$", "within", "P@") }};
    const Index {{ axes.join("o$ = p$ * stride_$ + phase_$") }};
    if (result >= pixels || {{ axes.join("o$ >= O@", " || ") }}) continue;
    const long long column = {{ axes.flat("o$", "O@") }};
{% else %}
    if (result >= pixels) continue;
    const long long column = result % plane;
{% endif %}
{% set plane = axes.join("O@", " * ") if transposed else "plane" %}
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const long long filter = first_filter + warp * ROWS + r, row = group * F + filter;
      if (filter >= F) continue;
{% if split %}
      partial[((blockIdx.y * N + batch) * M + row) * {{ plane }} + column] = totals[r][c] + sums[r][c];
{% else %}
      V v = totals[r][c] + sums[r][c];
{{ parts.lines(statements, 6) }}      y[(batch * M + row) * {{ plane }} + column] = narrow<{{ T }}>(v);
{% endif %}
    }
  }
}
