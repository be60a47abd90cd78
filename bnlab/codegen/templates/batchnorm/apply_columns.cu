{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
// The tensor is `rows` rows of `width` values. A thread keeps to V columns, whose lines stay in registers.
{{ packs.signature(threads) }}
  constexpr int V = {{ V }}, U = {{ U }};
  extern __shared__ __align__(16) unsigned char shared[];
  Line<Real>* const of_column = reinterpret_cast<Line<Real>*>(shared);

{% if job.needs_sums %}
  // Backwards, because the end of the tensor is what the sums left in the cache.
  const unsigned block = gridDim.x - 1 - blockIdx.x;
{% else %}
  const unsigned block = blockIdx.x;
{% endif %}
  const long long first_column = (long long)(block % unsigned(strips)) * blockDim.x * V;
  const long long column = first_column + threadIdx.x * V;
  const long long row = (long long)(block / unsigned(strips)) * blockDim.y * U + threadIdx.y;
  const auto inside = [&](int u) { return column < width && row + u * blockDim.y < rows; };
  const auto offset = [&](int u) { return (row + u * blockDim.y) * width + column; };

{{ packs.wait(true) }}  {{ packs.declare(job.reads) }}
#pragma unroll
  for (int u = 0; u < U; ++u)
    if (inside(u)) {
      {{ packs.load(job.reads, "offset(u)") | trim | indent(6) }}
    }

  // Stored by lane, then by thread, so that reading them back meets no bank conflict.
  const unsigned j = threadIdx.y * blockDim.x + threadIdx.x;
{{ packs.wait(false) }}  bool extreme = false;
  if (j < blockDim.x * V) {
    const long long c = (first_column + j) % channels;
    const Line<Real> line = {{ packs.line }};
    of_column[j % V * blockDim.x + j / V] = line, extreme = is_extreme(line);
  }
  if (__syncthreads_or(extreme)) {
#pragma unroll 1
    for (int e = 0; e < U * V && inside(e / V); ++e) {
      const long long i = offset(e / V) + e % V, c = (column + e % V) % channels;
      const auto terms = {{ packs.terms }};
      {{ passes.write_one(job.writes, "terms") | trim | indent(6) }}
    }
    return;
  }
  Line<Real> line[V];
#pragma unroll
  for (int k = 0; k < V; ++k) line[k] = of_column[k * blockDim.x + threadIdx.x];

#pragma unroll
  for (int u = 0; u < U; ++u)
    if (inside(u)) {
      {{ packs.write(job.writes, "offset(u)", "line[k]") | trim | indent(6) }}
    }
}
