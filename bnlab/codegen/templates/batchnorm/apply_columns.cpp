{% import "batchnorm/vectors.j2" as vectors with context %}
// {{ job.title }}: applies to each value the line of its column. The lines repeat every `period` values,
// and their table runs a pair past that, so a pair never has to wrap round.
{{ vectors.signature() }}
  {{ vectors.may_stream() }}
{% if job.needs_sums %}
  if (past_cache) task = tasks - 1 - task;  // the end is what the sums left in the cache
{% endif %}
  {{ vectors.writers() | trim | indent(2) }}
  const auto line_at = [=](long long slot) { return {{ vectors.line("load(%s + slot)") }}; };
{% if vectors.bfloat16 %}
  const auto slot = [=](long long j) { return j % 2 * (pitch / 2) + j / 2; };  // even columns, then odd ones
{% endif %}

  // A task takes one stretch of the flat tensor, in whole cache lines. Value i is in column j.
  const long long share = ceil_div(total, tasks * 64) * 64, end = smaller((task + 1) * share, total);
{% if job.may_be_extreme %}
  if (*any_extreme) {  // Rare: the slow path, one value at a time.
    {{ vectors.write_extreme("task * share", "end") | indent(4) }}
    return;
  }
{% endif %}
  long long i = task * share, j = i % period;
  while (i < end) {
{% set step = "L" if vectors.bfloat16 else "W" %}
    long long a = {{ "slot(j), b = slot(j + 1)" if vectors.bfloat16 else "j, b = j + L" }};
    if (i + W > end) return part(i, line_at(a), line_at(b), end - i), finish_streaming(stream);
    const long long last = smaller(end - W, i + period - 1 - j);
    for (; i <= last; i += W, j += W, a += {{ step }}, b += {{ step }}) whole(i, line_at(a), line_at(b), stream);
    if (j >= period) j -= period;
  }
  finish_streaming(stream);
}
