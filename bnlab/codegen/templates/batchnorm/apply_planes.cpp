{% import "batchnorm/vectors.j2" as vectors with context %}
// A task takes a stretch of the flat tensor.
{{ vectors.signature() }}
  {{ vectors.may_stream() }}
{% if job.needs_sums %}
  if (past_cache) task = tasks - 1 - task;  // the end is what the sums left in the cache
{% endif %}
  {{ vectors.sweep() | trim | indent(2) }}

  const long long share = ceil_div(total, tasks * 64) * 64, begin = task * share, plane = begin / inner;
  if (*any_extreme) {
    {{ vectors.write_extreme("begin", "smaller(begin + share, total)") | indent(4) }}
    return;
  }
  if (begin < total) sweep(begin, smaller(begin + share, total), plane % channels, (plane + 1) * inner, stream);
  finish_streaming(stream);
}
