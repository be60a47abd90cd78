{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
// Applies each channel's line to its columns, in `rows` rows of `width` values. A block takes some rows of one
// strip of columns. A thread keeps to V columns, so their lines stay in its registers.
{{ packs.body() }}
  extern __shared__ __align__(16) unsigned char shared[];
  Line<Real>* const column_lines = reinterpret_cast<Line<Real>*>(shared);

  // Find this thread's columns, and the first of its U rows.
{% if job.needs_sums %}
  // Blocks go backwards, because the end of the tensor is what the sums left in the cache.
  const unsigned block = gridDim.x - 1 - blockIdx.x;
{% else %}
  const unsigned block = blockIdx.x;
{% endif %}
  const long long first_column = (long long)(block % unsigned(strips)) * blockDim.x * V;
  const long long column = first_column + threadIdx.x * V;
  const long long row = (long long)(block / unsigned(strips)) * blockDim.y * U + threadIdx.y;
  const auto inside = [&](int u) { return column < width && row + u * blockDim.y < rows; };
  const auto offset = [&](int u) { return (row + u * blockDim.y) * width + column; };

  // Start the loads first, so that they are on their way while the lines are {{ "fetched" if job.needs_sums else "worked out" }}.
{{ packs.wait(true) }}  {{ packs.declare(job.reads) }}
#pragma unroll
  for (int u = 0; u < U; ++u)
    if (inside(u)) {
      {{ packs.load(job.reads, "offset(u)") | trim | indent(6) }}
    }

  // Thread j gets the line of the strip's column j. Their order in shared memory avoids bank conflicts below.
  const unsigned j = threadIdx.y * blockDim.x + threadIdx.x;
{{ packs.wait(false) }}{{ "  bool extreme = false;\n" if job.may_be_extreme }}  if (j < blockDim.x * V) {
    const long long c = (first_column + j) % channels;
    const Line<Real> line = {{ packs.line | indent(4) }};
    column_lines[j % V * blockDim.x + j / V] = line;
{% if job.may_be_extreme %}
    extreme = is_extreme(line);
  }
  if (__syncthreads_or(extreme)) {  // Rare: the whole block takes the slow path, one value at a time.
#pragma unroll 1
    for (int e = 0; e < U * V && inside(e / V); ++e) {
      const long long i = offset(e / V) + e % V, c = (column + e % V) % channels;
      const auto terms = {{ packs.terms }};
      {{ passes.write_one(job.writes, "terms") | trim | indent(6) }}
    }
    return;
  }
{% else %}
  }
  __syncthreads();
{% endif %}

  // Apply the lines, and store each pack of results in one access.
  Line<Real> line[V];
#pragma unroll
  for (int k = 0; k < V; ++k) line[k] = column_lines[k * blockDim.x + threadIdx.x];
#pragma unroll
  for (int u = 0; u < U; ++u)
    if (inside(u)) {
      {{ packs.write(job.writes, "offset(u)", "line[k]") | trim | indent(6) }}
    }
}
