{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
// A team of blockDim.x threads adds up a channel's partial sums, always in the same order.
{{ packs.signature(threads) }}
  const long long team = (long long)blockIdx.x * blockDim.y + threadIdx.y, c = smaller(team, channels - 1);
  {{ passes.fetch("count") | trim | indent(2) }}
  let_next_kernel_start();
  wait_for_previous_kernel();
  {{ passes.Total }} sums = {};
#pragma unroll 4
  for (long long part = threadIdx.x; part < parts; part += blockDim.x)
    sums = sums + reinterpret_cast<const {{ passes.Total }}*>(partial)[c * parts + part];
  sums = team_sum(sums);
  if (team < channels && threadIdx.x == 0) {
    {{ passes.finish() | trim | indent(4) }}
{% if job.writes %}
    reinterpret_cast<Line<Real>*>(lines)[c] = line_from<Real>(terms);
    {{ passes.save_found(packs.found) }}
{% endif %}
  }
}
