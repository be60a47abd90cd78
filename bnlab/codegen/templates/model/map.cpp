{% import "model/parts.j2" as parts with context %}
// {{ title }}, elementwise: a vector at a time.
{{ parts.opening() }}
  const long long rows = {{ rows }}, columns = {{ columns }};
  // The `count` results from (row, column) on: a whole vector, except at a row's end.
  const auto compute = [&](long long row, long long column, long long count) INLINE {
    V v;
{{ parts.lines(statements, 4) }}    put(y + row * columns + column, v, count);
  };
  // Rows are cut into pieces of {{ piece }} values, so that tasks can share even one long row.
  const long long per_row = ceil_div(columns, {{ piece }}), pieces = rows * per_row;
  for (long long piece = pieces * task / tasks, last = pieces * (task + 1) / tasks; piece < last; ++piece) {
    const long long row = piece / per_row, first = piece % per_row * {{ piece }};
    const long long end = smaller(first + {{ piece }}, columns), whole = end - end % LANES<V>;
    for (long long column = first; column < whole; column += LANES<V>) compute(row, column, LANES<V>);
    if (whole < end) compute(row, whole, end - whole);
  }
}
