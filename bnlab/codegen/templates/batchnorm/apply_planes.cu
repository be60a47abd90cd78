{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
// Applies each channel's line to its planes: runs of `inner` values. A block takes one tile of the flat tensor.
{{ packs.body() }}
  constexpr int THREADS = {{ threads }}, TILE = THREADS * U * V;
  extern __shared__ __align__(16) unsigned char shared[];
  Line<Real>* const plane_lines = reinterpret_cast<Line<Real>*>(shared);

  // Start the loads first, so that they are on their way while the lines are {{ "fetched" if job.needs_sums else "worked out" }}.
{% if job.needs_sums %}
  // Blocks take the tiles backwards, because the end of the tensor is what the sums left in the cache.
  const long long start = (long long)(gridDim.x - 1 - blockIdx.x) * TILE;
{% else %}
  const long long start = (long long)blockIdx.x * TILE;
{% endif %}
  const int size = smaller(total - start, TILE);
{{ packs.wait(true) }}  {{ packs.declare(job.reads) }}
#pragma unroll
  for (int u = 0; u < U; ++u) {
    const int j = (u * THREADS + threadIdx.x) * V;  // neighbouring threads read neighbouring packs
{% if job.reads[1:] %}
    if (j < size) {
      {{ packs.load(job.reads, "start + j") | trim | indent(6) }}
    }
{% else %}
    if (j < size) {{ packs.load(job.reads, "start + j") | trim }}
{% endif %}
  }

  // Value j is in the tile's plane (j + skipped) / min(inner, TILE). Division is slow, so multiply by
  // reciprocal = 2^32 / min(inner, TILE), rounded up, and keep the high 32 bits.
  const long long first_plane = start / inner;
  const unsigned skipped = larger(smaller(inner, TILE) - ((first_plane + 1) * inner - start), 0);
  const auto plane_of = [&](unsigned j) { return __umulhi(j + skipped, unsigned(reciprocal)); };

  // {{ "Fetch" if job.needs_sums else "Work out" }} each plane's line once for the whole block{{ ", in double" if not job.needs_sums }}.
{{ packs.wait(false) }}{{ "  bool extreme = false;\n" if job.may_be_extreme }}  for (unsigned plane = threadIdx.x; plane <= plane_of(size - 1); plane += THREADS) {
    const long long c = (first_plane + plane) % channels;
{% if job.may_be_extreme %}
    const Line<Real> line = {{ packs.line | indent(4) }};
    plane_lines[plane] = line;
    extreme |= is_extreme(line);
  }
  if (__syncthreads_or(extreme)) {  // Rare: the whole tile takes the slow path, one value at a time.
#pragma unroll 1
    for (int j = threadIdx.x; j < size; j += THREADS) {
      const long long i = start + j, c = (first_plane + plane_of(j)) % channels;
      const auto terms = {{ packs.terms }};
      {{ passes.write_one(job.writes, "terms") | trim | indent(6) }}
    }
    return;
  }
{% else %}
    plane_lines[plane] = {{ packs.line }};
  }
  __syncthreads();
{% endif %}

  // Apply the lines, and store each pack of results in one access.
#pragma unroll
  for (int u = 0; u < U; ++u) {
    const int j = (u * THREADS + threadIdx.x) * V;
    if (j < size) {
      const Line<Real> line = plane_lines[plane_of(j)];
{% if ragged %}
      // The pack's values from `edge` on are in the next plane.
      const Line<Real> next = plane_lines[plane_of(j + V - 1)];
      const int edge = (plane_of(j) + 1) * int(smaller(inner, TILE)) - (j + skipped);
      const auto line_of = [&](int k) { return k < edge ? line : next; };
{% endif %}
      {{ packs.write(job.writes, "start + j", "line_of(k)" if ragged else "line") | trim | indent(6) }}
    }
  }
}
