{% import "model/parts.j2" as parts with context %}
// The weights arrive at run time, so they are first put in the order in which the convolution reads them.
{{ parts.opening() }}
  for (long long i = size * task / tasks; i < size * (task + 1) / tasks; ++i)
    arranged[i] = order[i] > 0 ? widen(weights[(long long)order[i] - 1]) : 0;
}
