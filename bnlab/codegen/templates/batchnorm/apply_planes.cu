{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
// A block takes a tile of the flat tensor, and first works out the line of each plane in the tile.
{{ packs.signature(threads) }}
  constexpr int V = {{ V }}, U = {{ U }}, THREADS = {{ threads }}, TILE = THREADS * U * V;
  extern __shared__ __align__(16) unsigned char shared[];
  Line<Real>* const of_plane = reinterpret_cast<Line<Real>*>(shared);

{% if job.needs_sums %}
  // Backwards, because the end of the tensor is what the sums left in the cache.
  const long long start = (long long)(gridDim.x - 1 - blockIdx.x) * TILE;
{% else %}
  const long long start = (long long)blockIdx.x * TILE;
{% endif %}
  const int size = smaller(total - start, TILE);
{{ packs.wait(true) }}  {{ packs.declare(job.reads) }}
#pragma unroll
  for (int u = 0; u < U; ++u) {
    const int j = (u * THREADS + threadIdx.x) * V;
    if (j < size) {
      {{ packs.load(job.reads, "start + j") | trim | indent(6) }}
    }
  }

  // Element j is in the tile's plane (j + skipped) / min(inner, TILE); multiplying by `reciprocal` divides.
  const long long first_plane = start / inner;
  const unsigned skipped = larger(smaller(inner, TILE) - ((first_plane + 1) * inner - start), 0);
  const auto plane_of = [&](unsigned j) { return __umulhi(j + skipped, unsigned(reciprocal)); };
{{ packs.wait(false) }}  bool extreme = false;
  for (unsigned plane = threadIdx.x; plane <= plane_of(size - 1); plane += THREADS) {
    const long long c = (first_plane + plane) % channels;
    const Line<Real> line = {{ packs.line }};
    of_plane[plane] = line, extreme |= is_extreme(line);
  }
  if (__syncthreads_or(extreme)) {
#pragma unroll 1
    for (int j = threadIdx.x; j < size; j += THREADS) {
      const long long i = start + j, c = (first_plane + plane_of(j)) % channels;
      const auto terms = {{ packs.terms }};
      {{ passes.write_one(job.writes, "terms") | trim | indent(6) }}
    }
    return;
  }

#pragma unroll
  for (int u = 0; u < U; ++u) {
    const int j = (u * THREADS + threadIdx.x) * V;
    if (j < size) {
      const Line<Real> line = of_plane[plane_of(j)];
{% if ragged %}
      // A pack may run on into the next plane.
      const Line<Real> next = of_plane[plane_of(j + V - 1)];
      const int edge = (plane_of(j) + 1) * int(smaller(inner, TILE)) - (j + skipped);
      const auto line_of = [&](int k) { return k < edge ? line : next; };
{% endif %}
      {{ packs.write(job.writes, "start + j", "line_of(k)" if ragged else "line") | trim | indent(6) }}
    }
  }
}
