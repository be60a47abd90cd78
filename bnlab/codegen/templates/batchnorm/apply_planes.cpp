{% import "batchnorm/vectors.j2" as vectors with context %}
// {{ job.title }}: applies each channel's line to its planes, which are runs of `inner` values.
{{ vectors.signature() }}
  {{ vectors.may_stream() }}
{% if job.needs_sums %}
  if (past_cache) task = tasks - 1 - task;  // the end is what the sums left in the cache
{% endif %}
  {{ vectors.sweep() | trim | indent(2) }}

  // A task takes one stretch of the flat tensor, in whole cache lines.
  const long long share = ceil_div(total, tasks * 64) * 64, begin = task * share, plane = begin / inner;
{% if job.may_be_extreme %}
  if (*any_extreme) {  // Rare: the slow path, one value at a time.
    {{ vectors.write_extreme("begin", "smaller(begin + share, total)") | indent(4) }}
    return;
  }
{% endif %}
  if (begin < total) sweep(begin, smaller(begin + share, total), plane % channels, (plane + 1) * inner, stream);
  finish_streaming(stream);
}
