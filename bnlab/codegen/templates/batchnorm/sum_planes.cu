{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
{% set lanes = "lanes[u]" if ragged else none %}
{% macro take(tensors, loads) %}
{{ packs.declare(tensors) }}
long long offset[U];
unsigned lanes[U];
#pragma unroll
for (int u = 0; u < U; ++u, advance(walk)) {
  offset[u] = offset_of(walk), lanes[u] = step + u < steps ? lanes_of(walk) : 0;
  if (lanes[u]) {
    {{ loads | trim | indent(4) }}
  }
}
{%- endmacro %}
{# Goes over the thread's values once more, one by one, as i. #}
{% macro each_value() %}
walk = start;
#pragma unroll 1
for (int step = 0; step < steps; ++step, advance(walk))
#pragma unroll 1
  for (int k = 0; k < V; ++k)
    if (const long long i = offset_of(walk) + k; lanes_of(walk) >> k & 1)
{%- endmacro %}
{% if resident %}
// A team of blockDim.x threads sums a whole channel, keeps it on chip, and then writes its results.
{% else %}
// A team of blockDim.x threads sums one of a channel's `splits` parts.
{% endif %}
{{ packs.body() }}
{% if resident %}
  extern __shared__ __align__(16) unsigned char shared[];
  Pack<T, V>* const stash = reinterpret_cast<Pack<T, V>*>(shared);
  const int threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;
  const long long team = (long long)blockIdx.x * blockDim.y + threadIdx.y;
  const bool active = team < channels;
  const long long c = active ? team : 0;
{% else %}
  const long long c = blockIdx.x % unsigned(channels), split = blockIdx.x / unsigned(channels);
  const bool active = true;
  let_next_kernel_start();
{% endif %}

  // Number the channel's packs plane by plane, `plane_packs` to a plane. A thread takes every blockDim.x-th, and
  // finds the next by adding, as division is slow. `room` counts the values left in the plane; when they run out,
  // `gap` skips the other channels. To fit an int, `room` starts at 2^30 at most, more than any thread travels.
  struct Walk { long long position; int room; };
  const auto advance = [&](Walk& walk) {
    walk.position += stride, walk.room -= int(stride_in_plane);
    if (walk.room <= 0) walk.position += gap, walk.room += int(plane_room);
  };
{% if ragged %}
  // A plane starts anywhere within a pack: read from the pack's start, and use the plane's lanes only.
  const auto offset_of = [](Walk walk) { return walk.position & -V; };
  const auto lanes_of = [&](Walk walk) {
    const int lead = int(walk.position) & (V - 1), last = min(max(walk.room + lead - int(plane_packs * V - inner), 0), V);
    return ((1u << last) - 1) & ~0u << (walk.room == int(plane_room) ? lead : 0);
  };
{% else %}
  // Where a pack starts, and a bit for each of its values that is in the plane: here, all of them.
  const auto offset_of = [](Walk walk) { return walk.position; };
  const auto lanes_of = [](Walk) { return (1u << V) - 1; };
{% endif %}
  // This thread starts `at` values into the plane of sample `row`, and has `steps` packs in all.
{% if resident %}
  const unsigned first_pack = threadIdx.x, row = first_pack / unsigned(plane_packs), at = (first_pack - row * unsigned(plane_packs)) * V;
{% else %}
  const long long first_pack = split * depth * blockDim.x + threadIdx.x, row = first_pack / plane_packs, at = (first_pack - row * plane_packs) * V;
{% endif %}
  const Walk start = {(row * channels + c) * inner + at, int(at ? smaller(plane_packs * V - at, plane_room - V) : plane_room)};
  const unsigned left = active ? larger(smaller(outer * plane_packs - first_pack, depth * blockDim.x), 0) : 0;
  const int steps = (left + blockDim.x - 1) / blockDim.x;
  {{ passes.fetch() | trim | indent(2) }}

  // Sum the thread's values in Real, about a pivot: {{ "the mean of its first few values, so that nothing cancels" if job.forward else "the channel's mean" }}.
  Sums<Real> run = {};
  Real pivot = {{ "0" if job.forward else "Real(channel_mean)" }};
{% if job.forward %}
  int counted = 0;
{% endif %}
  Walk walk = start;
  for (int step = 0; step < steps; step += U) {
    {{ take(job.summed, packs.load(job.summed, "offset[u]")) | indent(4) }}
{% if ahead %}
    if (step == 0) {  // Ask for the rest now, so that only the first packs wait for memory.
      Walk later = walk;
#pragma unroll 1
      for (int asked = U; asked < steps && asked < U + {{ ahead }}; ++asked, advance(later)) {
        {{ packs.ask_for("offset_of(later)") | trim | indent(8) }}
      }
    }
{% endif %}
    const auto used = [&](int u, int k) { return {{ "lanes[u] >> k & 1" if ragged else "lanes[u] != 0" }}; };
{% if job.forward %}
    int arrived = 0;
#pragma unroll
    for (int u = 0; u < U; ++u) arrived += __popc(lanes[u]);
    if (counted == 0 && arrived) {
{% if job.shift_per_part %}
      PivotSample<Real> sample;
#pragma unroll
      for (int e = 0; e < U * V; ++e)
        if (used(e / V, e % V)) add_sample(sample, x_in[e / V].at[e % V]);
      pivot = trimmed_mean(sample, arrived);
{% else %}
#pragma unroll
      for (int u = 0; u < U; ++u)
#pragma unroll
        for (int k = 0; k < V; ++k) pivot += used(u, k) ? widen(x_in[u].at[k]) : 0;
      pivot /= arrived;
{% endif %}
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
        {{ packs.store("dresidual", "dy_in[u]", "offset[u]", lanes) }}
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

  // Go on in double, and add up across the team.
{% if job.shift_per_part %}
  ShiftedSums sums = {run.first, run.second, double(counted), pivot};
{% else %}
  Sums<double> sums = {run.first, run.second};
{% endif %}
{% if job.below_float64 %}
{% if job.forward %}
  sums = recentre(sums, counted, counted ? pivot : shift, shift);
{% endif %}
  if (!{{ passes.trusted("run", "pivot == 0 ? Real(shift) : pivot" if job.forward else "pivot", passes.magnifies("widen(inv_std[c])")) }}) {  // Out of range: sum again, in double.
    sums = {};
    {{ each_value() | indent(4) }}
          {{ passes.add_again("sums", "i", "shift" if job.forward else "pivot") }}
  }
{% endif %}
  sums = team_sum(sums);
{% if not resident %}
  if (threadIdx.x == 0) reinterpret_cast<{{ passes.Total }}*>(partial)[c * splits + split] = sums;
{% else %}

  // One thread turns the sums into the channel's results and its line, and shares the line with its team.
  __shared__ Line<Real> team_lines[{{ threads // 32 }}];
  __shared__ {{ passes.Terms }} team_terms[{{ threads // 32 }}];
  if (active && threadIdx.x == 0) {
    {{ passes.finish("outer * inner") | trim | indent(4) }}
    team_lines[threadIdx.y] = line_from<Real>(terms), team_terms[threadIdx.y] = terms;
  }
  __syncthreads();
  if (!active) return;

  // Apply the line. The first `kept` packs come back from shared memory, and any others from the tensor.
  const Line<Real> line = team_lines[threadIdx.y];
  if (is_extreme(line)) {  // Rare: the slow path, one value at a time.
    {{ each_value() | indent(4) }}
          {{ passes.write_one(job.writes[:1], "team_terms[threadIdx.y]") | trim }}
    return;
  }
  walk = start;
  for (int step = 0; step < steps; step += U) {
    {{ take(job.reads, packs.recall("offset[u]")) | indent(4) }}
#pragma unroll
    for (int u = 0; u < U; ++u)
      if (lanes[u]) {
        {{ packs.write(job.writes[:1], "offset[u]", "line", false, lanes) | trim | indent(8) }}
      }
  }
{% endif %}
}
