{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
{% set lanes = "lanes[u]" if ragged else none %}
{% macro locate() %}
offset[u] = walk.offset(), lanes[u] = step + u < steps ? walk.lanes() : 0;
walk.advance();
{%- endmacro %}
{% if resident %}
// A team of blockDim.x threads sums a whole channel, keeps it on chip, and then writes its results.
{% else %}
// A team of blockDim.x threads sums one of a channel's `splits` parts.
{% endif %}
{{ packs.signature(threads) }}
  constexpr int V = {{ V }}, U = {{ U }};
{% if resident %}
  extern __shared__ __align__(16) unsigned char shared[];
  Pack<T, V>* const stash = reinterpret_cast<Pack<T, V>*>(shared);
  const int threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;
  const long long team = (long long)blockIdx.x * blockDim.y + threadIdx.y, split = 0;
  const bool active = team < channels;
  const long long c = active ? team : 0;
{% else %}
  const long long c = blockIdx.x % unsigned(channels), split = blockIdx.x / unsigned(channels);
  const bool active = true;
{% endif %}

  // The channel's packs are numbered plane by plane, `span` a plane, and dealt round the team.
  struct Walk {
    long long plane, at, plane_step, at_step, pitch, limit, inner;
{% if ragged %}
    // A plane starts anywhere within a pack: read from the pack's start, and use the plane's lanes only.
    __device__ long long offset() const { return plane - plane % V + at; }
    __device__ unsigned lanes() const {
      const int first = at ? 0 : plane % V, last = larger(smaller(plane + inner - offset(), V), 0);
      return ((1u << last) - 1) >> first << first;
    }
{% else %}
    __device__ long long offset() const { return plane + at; }
    __device__ unsigned lanes() const { return (1u << V) - 1; }
{% endif %}
    __device__ void advance() {
      plane += plane_step, at += at_step;
      if (at >= limit) plane += pitch, at -= limit;
    }
  };
  const long long first_pack = split * depth * blockDim.x + threadIdx.x, pitch = channels * inner;
  const Walk start = {first_pack / span * pitch + c * inner, first_pack % span * V,
                      blockDim.x / span * pitch, blockDim.x % span * V, pitch, span * V, inner};
  const unsigned left = active ? larger(smaller(outer * span - first_pack, depth * blockDim.x), 0) : 0;
  const int steps = (left + blockDim.x - 1) / blockDim.x;
  {{ passes.fetch() | trim | indent(2) }}

  Sums<Real> run = {};
  Real pivot = {{ "0" if job.forward else "Real(centre)" }};
{% if job.forward %}
  int counted = 0;
{% endif %}
  Walk walk = start;
  for (int step = 0; step < steps; step += U) {
    {{ packs.declare(job.summed) }}
    long long offset[U];
    unsigned lanes[U];
#pragma unroll
    for (int u = 0; u < U; ++u) {
      {{ locate() | indent(6) }}
      if (lanes[u]) {
        {{ packs.load(job.summed, "offset[u]") | trim | indent(8) }}
      }
    }
    const auto used = [&](int u, int k) { return {{ "lanes[u] >> k & 1" if ragged else "lanes[u] != 0" }}; };
{% if job.forward %}
    int arrived = 0;
#pragma unroll
    for (int u = 0; u < U; ++u) arrived += __popc(lanes[u]);
    if (counted == 0 && arrived) {
#pragma unroll
      for (int u = 0; u < U; ++u)
#pragma unroll
        for (int k = 0; k < V; ++k) pivot += used(u, k) ? widen(x_[u].at[k]) : 0;
      pivot /= arrived;
    }
    counted += arrived;
{% endif %}
#pragma unroll
    for (int u = 0; u < U; ++u)
      if (lanes[u]) {
{% if packs.mask() %}
        {{ packs.mask() | trim | indent(8) }}
{% endif %}
{% if job.has("dresidual") %}
        {{ packs.store("dresidual", "dy_[u]", "offset[u]", lanes) }}
{% endif %}
        Sums<Real> part = {};
#pragma unroll
        for (int k = 0; k < V; ++k)
          if (used(u, k)) {{ passes.accumulate("part", packs.value % "x", "pivot", packs.value % "dy") }}
        run = run + part;
{% if resident %}
        {{ packs.keep() | trim | indent(8) }}
{% endif %}
      }
  }

  Sums<double> sums = {run.first, run.second};
{% if job.forward %}
  if ({{ passes.in_range("run.second") }}) {
    sums = recentre(sums, counted, counted ? pivot : shift, shift);
  } else {  // Go over the values again in double.
    sums = {}, walk = start;
    for (int step = 0; step < steps; ++step, walk.advance())
      for (int k = 0; k < V; ++k)
        if (walk.lanes() >> k & 1) add_moments<double>(sums, widen(x[walk.offset() + k]), shift);
  }
{% endif %}
  sums = team_sum(sums);
{% if not resident %}
  if (threadIdx.x == 0) reinterpret_cast<Sums<double>*>(partial)[c * splits + split] = sums;
{% else %}

  __shared__ Line<Real> of_team[32];
  if (active && threadIdx.x == 0) {
    {{ passes.finish("of_team[threadIdx.y]", "outer * inner") | trim | indent(4) }}
  }
  __syncthreads();
  if (!active) return;

  const Line<Real> line = of_team[threadIdx.y];
  walk = start;
  for (int step = 0; step < steps; step += U) {
    {{ packs.declare(job.reads) }}
    long long offset[U];
    unsigned lanes[U];
#pragma unroll
    for (int u = 0; u < U; ++u) {
      {{ locate() | indent(6) }}
      if (lanes[u]) {
        {{ packs.recall("offset[u]") | trim | indent(8) }}
      }
    }
#pragma unroll
    for (int u = 0; u < U; ++u)
      if (lanes[u]) {
        {{ packs.write(job.writes[:1], "offset[u]", "line", false, lanes) | trim | indent(8) }}
      }
  }
{% endif %}
}
