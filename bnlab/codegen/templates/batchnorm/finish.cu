{% import "batchnorm/passes.j2" as passes with context %}
{% import "batchnorm/packs.j2" as packs with context %}
// {{ job.name }}, between the passes: a team of blockDim.x threads finishes each channel.
extern "C" __global__ void __launch_bounds__({{ threads }}, 1) {{ name }}({{ parameters | wrap_arguments }}) {
  using Real [[maybe_unused]] = {{ Real }};

  // Read the channel's own values while the kernel before is still summing.
  const long long team = (long long)blockIdx.x * blockDim.y + threadIdx.y, c = smaller(team, channels - 1);
  {{ passes.fetch("count") | trim | indent(2) }}
  let_next_kernel_start();
  wait_for_previous_kernel();

  // Add up its partial sums, always in the same order, so that every run gives the same bits.
  {{ passes.Total }} sums = {};
#pragma unroll 4
  for (long long part = threadIdx.x; part < parts; part += blockDim.x)
    sums = sums + reinterpret_cast<const {{ passes.Total }}*>(partial)[c * parts + part];
  sums = team_sum(sums);

  // One thread turns the sums into the channel's results{{ ", and its line for the next kernel" if job.writes }}.
  if (team < channels && threadIdx.x == 0) {
    {{ passes.finish() | trim | indent(4) }}
{% if job.writes %}
    reinterpret_cast<Line<Real>*>(lines)[c] = line_from<Real>(terms);
    {{ passes.save_reduced(packs.reduced) }}
{% endif %}
  }
}
