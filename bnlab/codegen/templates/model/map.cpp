{% import "model/parts.j2" as parts with context %}
// {{ title }}, elementwise: a vector at a time.
{{ parts.opening() }}
  const long long rows = {{ rows }}, columns = {{ columns }};
  // The `count` results from (row, column) on: a whole vector, except at a row's end.
  const auto compute = [&](long long row, long long column, long long count) INLINE {
    V v;
{{ parts.lines(statements, 4) }}    put(y + row * columns + column, v, count);
  };
{% if gathers %}
  // A column's values lie apart, as in a transposition. So a band of rows goes down each column, while its cache lines last.
  const long long bands = ceil_div(rows, {{ band }}), whole = columns - columns % LANES<V>;
  const long long per_band = ceil_div(columns, {{ piece }}), pieces = bands * per_band;
  for (long long piece = pieces * task / tasks, last = pieces * (task + 1) / tasks; piece < last; ++piece) {
    const long long top = piece / per_band * {{ band }}, bottom = smaller(top + {{ band }}, rows), first = piece % per_band * {{ piece }};
    for (long long column = first; column < smaller(first + {{ piece }}, columns); column += LANES<V>)
      for (long long row = top; row < bottom; ++row)
        column < whole ? compute(row, column, LANES<V>) : compute(row, column, columns - whole);
  }
{% else %}
  // Rows are cut into pieces of {{ piece }} values, so that tasks can share even one long row.
  const long long per_row = ceil_div(columns, {{ piece }}), pieces = rows * per_row;
  for (long long piece = pieces * task / tasks, last = pieces * (task + 1) / tasks; piece < last; ++piece) {
    const long long row = piece / per_row, first = piece % per_row * {{ piece }};
    const long long end = smaller(first + {{ piece }}, columns), whole = end - end % LANES<V>;
    for (long long column = first; column < whole; column += LANES<V>) compute(row, column, LANES<V>);
    if (whole < end) compute(row, whole, end - whole);
  }
{% endif %}
}
