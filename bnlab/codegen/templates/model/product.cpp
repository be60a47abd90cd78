{% import "model/parts.j2" as parts with context %}
// y = a @ b{{ ", then " ~ epilogue if epilogue }}, where a is {{ sizes.m }} x {{ sizes.k }} and b is {{ sizes.k }} x {{ sizes.n }}.
// A task works on {{ rows }} rows and one vector of columns at a time.
{{ parts.opening() }}
  constexpr int ROWS = {{ rows }};
  const long long m = {{ sizes.m }}, k = {{ sizes.k }}, n = {{ sizes.n }};
  const long long pieces = {{ pieces }}, down = larger(ceil_div(m, ROWS), 1);
  for (long long piece = pieces * task / tasks, last = pieces * (task + 1) / tasks; piece < last; ++piece) {
    const long long batch = piece / down, top = piece % down * ROWS;
    for (long long column = 0; column < n; column += LANES<V>) {
      const long long count = smaller(n - column, LANES<V>);
      // Each load of b serves all the rows. Sums go in runs, so that a long product's rounding doesn't build up.
      V sums[ROWS] = {}, totals[ROWS] = {};
      for (long long front = 0;; front += PRODUCT_RUN) {
        for (long long p = front; p < smaller(front + PRODUCT_RUN, k); ++p) {
          const V weights = fetch<V>(b + {{ b[0] }} + p * {{ b[1] }} + column * {{ b[2] }}, {{ b[2] }}, count);
#pragma GCC unroll {{ rows }}
          for (int i = 0; i < ROWS; ++i)
            sums[i] += widen(a[{{ a[0] }} + smaller(top + i, m - 1) * {{ a[1] }} + p * {{ a[2] }}]) * weights;
        }
        if (front + PRODUCT_RUN >= k) break;
#pragma GCC unroll {{ rows }}
        for (int i = 0; i < ROWS; ++i) carry(totals[i], sums[i]);
      }
      // Finish each vector of sums in a register, and store it.
      for (int i = 0; i < ROWS && top + i < m; ++i) {
        const long long row = batch * m + top + i;
        V v = k > PRODUCT_RUN ? totals[i] + sums[i] : sums[i];
{{ parts.lines(statements, 8) }}        put(y + row * n + column, v, count);
      }
    }
  }
}
