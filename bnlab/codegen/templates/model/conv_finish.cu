{% import "model/parts.j2" as parts with context %}
// Adds the parts of a split convolution's sums{{ ", then " ~ epilogue if epilogue }}.
// Their order is fixed, so each run gives the same bits, as atomic additions would not.
{{ parts.opening() }}
  const long long i = blockIdx.x * {{ threads }}LL + threadIdx.x, count = N * M * plane;
  if (i >= count) return;
  [[maybe_unused]] const long long batch = i / plane / M;
  [[maybe_unused]] const long long row = i / plane % M;
  [[maybe_unused]] const long long column = i % plane;
  V v = 0;
  for (int part = 0; part < parts; ++part) v += partial[part * count + i];
{{ parts.lines(statements, 2) }}  y[i] = narrow<{{ T }}>(v);
}
