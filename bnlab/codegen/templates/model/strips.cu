{% import "model/parts.j2" as parts with context %}
{% import "model/windows.j2" as windows with context %}
{% set first = axes.names[0] %}
{% set FIRST = first | upper %}
{% set long = taps > 256 and kind != "max_pool" %}
{% if kind == "depthwise" %}
// Depthwise {{ "transposed " if transposed }}convolution of x (N, M / F, {{ axes.join("@") }}): each channel has F filters, and y is (N, M, {{ axes.join("O@") }}).
{% else %}
// The {{ "largest value in" if kind == "max_pool" else "mean of" }} each window of x (N, M, {{ axes.join("@") }}), which gives y (N, M, {{ axes.join("O@") }}).
{% endif %}
// There is little arithmetic for each value, so nothing is staged in shared memory: the L1 cache serves the overlap.
{{ windows.fused() }}{{ parts.opening(blocks=1) }}
  using Index = {{ Index }};  // within one plane
  constexpr Index {{ steps.items() | map("join", " = ") | wrap_arguments(6, 88) | trim }};
  constexpr int STRIP = {{ strip }};  // a thread's results along {{ first }}{{ ". Where their windows overlap, a value is loaded once" if strip > 1 }}

  // 1. Find the thread's strip. Neighbouring threads take neighbouring columns, so the loads coalesce.
  const long long i = blockIdx.x * {{ threads }}LL + threadIdx.x;
  const long long strips = {{ (["ceil_div(O%s, STRIP)" % FIRST] + axes.each("O@")[1:]) | join(" * ") }}, plane = i / strips;
  if (plane >= N * M) return;
  const long long batch = plane / M, m = plane % M;
  const Index place = i % strips, {{ axes.unflat("o$", "place", "Index(O@)") | replace("o%s =" % first, "strip =") }};

  // 2. Walk the windows.
{% if transposed %}
  // Input i adds to output i * stride + tap * dilation - pad, so only every period-th tap reaches this result.
  const Index o{{ first }} = strip;
{{ windows.first_taps("o$") }}{% else %}
  const Index {{ axes.join("corner_$ = o$ * stride_$ - pad_$") | replace("= o%s " % first, "= strip * STRIP ") }};
{% endif %}
{% set unrolls = {False: "" if taps <= 9 and not transposed else " 1", True: "" if short else " 4"} %}
{% set results = "largest" if kind == "max_pool" else "sums" %}
{% if kind == "max_pool" %}
  const Real LOWEST = -__int_as_float(0x7f800000);  // minus infinity
  Real largest[STRIP] = {{ "{" ~ (["LOWEST"] * strip) | join(", ") ~ "}" }};
{% else %}
  Real sums[STRIP] = {}{{ ", totals[STRIP] = {}" if long }};
{% endif %}
{% if may_be_empty %}
  if ({{ axes.join("@ > 0", " && ") }})
{% endif %}
{% for name in axes.names | reverse %}
#pragma unroll{{ unrolls[loop.last] }}
{% set pad = "  " * loop.index %}
{% if transposed %}
{{ pad }}for (Index k{{ name }} = first_{{ name }}; k{{ name }} < K{{ name | upper }}; k{{ name }} += period_{{ name }})
{% else %}
{{ pad }}for (Index k{{ name }} = 0; k{{ name }} < K{{ name | upper }}; ++k{{ name }})
{% endif %}
{% endfor %}
#pragma unroll
{% filter indent(2 + 2 * axes.names | length, first=True) %}
for (int s = 0; s < STRIP; ++s) {
{% if transposed %}
  const Index {{ axes.join("$ = Index(o$ + pad_$ - k$ * dilation_$) / stride_$") }};
{% else %}
  const Index {{ axes.join("$ = corner_$ + k$ * dilation_$") | replace("corner_%s +" % first, "corner_%s + s * stride_%s +" % (first, first)) }};
{% endif %}
{{ windows.read("m / F" if kind == "depthwise" else "m", 2) }}
{% if kind == "max_pool" %}
  if (inside && (v > largest[s] || v != v)) largest[s] = v;  // NaN wins
{% elif kind == "depthwise" %}
  sums[s] += (inside ? v : 0) * widen(weights[m * {{ axes.join("K@", " * ") }} + {{ axes.flat("k$", "K@") }}]);
{% else %}
  sums[s] += inside ? v : 0;
{% endif %}
{% if long %}
  carry(totals[s], sums[s]);  // so that a long sum's rounding doesn't build up
{% endif %}
}
{% endfilter %}

  // 3. Finish each result in its register, and store it.
#pragma unroll
  for (int s = 0; s < STRIP; ++s) {
{% if not transposed %}
    const Index o{{ first }} = strip * STRIP + s;
    if (o{{ first }} >= O{{ FIRST }}) break;
{% endif %}
    const long long row = m, column = {{ axes.flat("o$", "O@") }};
    V v = {{ "totals[s] + " if long }}{{ results }}[s];
{% if kind == "average_pool" %}
    // Count the taps that {{ "fall on x or its padding: a last window may pass even that" if counts_padding else "fall on x" }}.
    Index {{ axes.join("taps_$ = 0") }};
{% for name in axes.names %}
    for (Index k = 0, at = o{{ name }} * stride_{{ name }} - pad_{{ name }}; k < K{{ name | upper }}; ++k, at += dilation_{{ name }})
      taps_{{ name }} += {{ ("at < @ + end_pad_$" if counts_padding else "at >= 0 && at < @") | replace("@", name | upper) | replace("$", name) }};
{% endfor %}
    v /= {{ axes.join("Real(taps_$)", " * ") }};
{% endif %}
{{ parts.lines(statements, 4) }}    y[(batch * M + row) * {{ axes.join("O@", " * ") }} + column] = narrow<{{ T }}>(v);
  }
}
