{% import "model/parts.j2" as parts with context %}
// Elementwise. A task takes whole pieces of rows.
{{ parts.opening() }}
  const long long rows = {{ rows }}, columns = {{ columns }};
  const auto compute = [&](long long row, long long column, long long count) INLINE {
    V v;
{{ parts.lines(statements, 4) }}    put(y + row * columns + column, v, count);
  };
  const long long per_row = ceil_div(columns, {{ piece }}), pieces = rows * per_row;
  for (long long piece = pieces * task / tasks, last = pieces * (task + 1) / tasks; piece < last; ++piece) {
    const long long row = piece / per_row, first = piece % per_row * {{ piece }};
    const long long end = smaller(first + {{ piece }}, columns), whole = end - end % LANES<V>;
    for (long long column = first; column < whole; column += LANES<V>) compute(row, column, LANES<V>);
    if (whole < end) compute(row, whole, end - whole);
  }
}
