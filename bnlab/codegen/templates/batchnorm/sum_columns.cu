{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
// The tensor is `rows` rows of `width` values. A thread keeps to V columns and takes up to `depth` rows.
{% if resident %}
// A block sums a whole strip of columns, keeps it on chip, and then writes its results.
{% else %}
// A block sums one of a strip's `splits` parts.
{% endif %}
{{ packs.body() }}
  extern __shared__ __align__(16) unsigned char shared[];
  using Total = {{ passes.Total }};
  Total* const warp_sums = reinterpret_cast<Total*>(shared);
  const int threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int strip_width = blockDim.x * V, warps = threads / 32;
{% if resident %}
  Line<Real>* const column_lines = reinterpret_cast<Line<Real>*>(warp_sums + warps * strip_width);
  Pack<T, V>* const stash = reinterpret_cast<Pack<T, V>*>(column_lines + strip_width);
{% endif %}

  // Find this thread's columns, its first row, and how many rows (`steps`) it has.
  const long long first_column = (long long)(blockIdx.x % unsigned(strips)) * strip_width;
  const long long split = blockIdx.x / unsigned(strips), first_row = split * depth * blockDim.y;
  const long long column = first_column + threadIdx.x * V;
  const int block_rows = smaller(rows - first_row, depth * blockDim.y);
  const int steps = column < width ? (block_rows + blockDim.y - 1 - threadIdx.y) / blockDim.y : 0;
  const long long start = (first_row + threadIdx.y) * width + column, stride = blockDim.y * width;
  const auto offset = [&](int step) { return start + step * stride; };

  // Thread j will add up the block's sums of the strip's column j. It reads that channel's own values early.
  const bool finishes = thread < strip_width && first_column + thread < width;
  const long long c = finishes ? (first_column + thread) % channels : 0{{ ", inner = 1" if (job.forward if job.below_float64 else resident) }};
  {{ passes.fetch() | trim | indent(2) }}

{% if not resident %}
  let_next_kernel_start();
{% endif %}
  // Sum each column in Real, about a pivot: {{ "the mean of its first few values, so that nothing cancels" if job.forward else "the channel's mean" }}.
  Sums<Real> run[V] = {};
  Real pivot[V];
{% if job.forward and job.below_float64 %}
  // The column's first value is the shift, to which every thread moves its sums.
  const Pack<T, V> origin = load_pack<V>(x + (column < width ? column : 0));
{% endif %}
#pragma unroll
  for (int k = 0; k < V; ++k)
{% if job.forward %}
    pivot[k] = 0;
{% else %}
    pivot[k] = Real(widen(mean[width == channels && steps ? column + k : (column + k) % channels]));
{% endif %}

  for (int step = 0{{ ", asked = U" if ahead }}; step < steps; step += U) {
    {{ packs.declare(job.summed) }}
#pragma unroll
    for (int u = 0; u < U; ++u)
      if (step + u < steps) {
        {{ packs.load(job.summed, "offset(step + u)") | trim | indent(8) }}
      }
{% if ahead %}
#pragma unroll 1
    for (; asked < steps && asked < step + U + {{ ahead }}; ++asked) {
      {{ packs.ask_for("offset(asked)") | trim | indent(6) }}
    }
{% endif %}
{% if job.shift_per_part %}
    if (step == 0) {
#pragma unroll
      for (int k = 0; k < V; ++k) {
        PivotSample<Real> sample;
#pragma unroll
        for (int u = 0; u < U; ++u)
          if (u < steps) add_sample(sample, x_in[u].at[k]);
        pivot[k] = trimmed_mean(sample, steps < U ? steps : U);
      }
    }
{% elif job.forward %}
    if (step == 0) {
      const Real share = Real(1) / (steps < U ? steps : U);
#pragma unroll
      for (int k = 0; k < V; ++k)
#pragma unroll
        for (int u = 0; u < U; ++u) pivot[k] += u < steps ? widen(x_in[u].at[k]) * share : 0;
    }
{% endif %}
#pragma unroll
    for (int u = 0; u < U; ++u)
      if (step + u < steps) {
{% if packs.mask() %}
        {{ packs.mask() | trim | indent(8) }}
{% endif %}
{% if job.has("dresidual") %}
        {{ packs.store("dresidual", "dy_in[u]", "offset(step + u)", none) }}
{% endif %}
#pragma unroll
        for (int k = 0; k < V; ++k) {{ passes.accumulate("run[k]", packs.value % "x", "pivot[k]", packs.value % "dy") }}
{% if resident %}
        {{ packs.keep() | trim | indent(8) }}
{% endif %}
      }
  }

  // Go on in double, and add up across each warp.
#pragma unroll
  for (int k = 0; k < V; ++k) {
    Total sums = {run[k].first, run[k].second{{ ", double(steps), pivot[k]" if job.shift_per_part }}};
{% if job.below_float64 %}
{% set about = "widen(origin.at[k])" if job.forward else "pivot[k]" %}
{% if job.forward %}
    sums = recentre(sums, steps, pivot[k], {{ about }});
{% endif %}
    if (!{{ passes.trusted("run[k]", "pivot[k] == 0 ? %s : pivot[k]" % about if job.forward else about, passes.magnifies("widen(inv_std[unsigned(column + k) % unsigned(channels)])"), "||\n         ") }}) {
      sums = {};  // Out of range: sum again, in double.
#pragma unroll 1
      for (int step = 0; step < steps; ++step)
        {{ passes.add_again("sums", "offset(step) + k", about) }}
    }
{% endif %}
    sums = warp_sum(sums, blockDim.x);
    if (thread % 32 < blockDim.x) warp_sums[thread / 32 * strip_width + threadIdx.x * V + k] = sums;
  }
  __syncthreads();

  // Add up across the warps, always in the same order, {{ "and turn the sums into each channel's results and line" if resident else "and save this part's sums" }}.
{% if resident %}
  {{ passes.Terms }} own_terms = {};
  bool extreme = false;
{% endif %}
  if (finishes) {
    Total sums = {};
    for (int warp = 0; warp < warps; ++warp) sums = sums + warp_sums[warp * strip_width + thread];
{% if resident %}
    {{ passes.finish("rows") | trim | indent(4) }}
    const Line<Real> line = line_from<Real>(terms);
    column_lines[thread % V * blockDim.x + thread / V] = line, own_terms = terms, extreme = is_extreme(line);
{% else %}
    // A row may hold the channels several times over, to make it a whole number of packs.
    const long long repeat = (first_column + thread) / channels;
{% if job.forward and job.below_float64 %}
    sums = recentre(sums, block_rows, widen(x[first_column + thread]), shift);
{% endif %}
    reinterpret_cast<Total*>(partial)[(c * (width / channels) + repeat) * splits + split] = sums;
{% endif %}
  }
{% if resident %}
  if (__syncthreads_or(extreme)) {  // Rare: the whole block takes the slow path, one value at a time.
#pragma unroll 1
    for (long long i = c; finishes && i < rows * width; i += width)
      {{ passes.write_one(job.writes[:1], "own_terms") | trim }}
    return;
  }
  if (steps == 0) return;

  // Apply the lines. The first `kept` packs come back from shared memory, and any others from the tensor.
  Line<Real> line[V];
#pragma unroll
  for (int k = 0; k < V; ++k) line[k] = column_lines[k * blockDim.x + threadIdx.x];
  for (int step = 0; step < steps; step += U) {
    {{ packs.declare(job.reads) }}
#pragma unroll
    for (int u = 0; u < U; ++u)
      if (step + u < steps) {
        {{ packs.recall("offset(step + u)") | trim | indent(8) }}
      }
#pragma unroll
    for (int u = 0; u < U; ++u)
      if (step + u < steps) {
        {{ packs.write(job.writes[:1], "offset(step + u)", "line[k]", false) | trim | indent(8) }}
      }
  }
{% endif %}
}
