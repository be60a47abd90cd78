// A fully connected layer on weights packed in panels: K rows of two vectors each, one panel after another.

// ROWS x COLUMNS sums stay in registers. finish(row, column, sums, count) gets them a vector at a time.
template <class V, int K, int STRIDE, int ROWS, int COLUMNS, class T, class Real, class Finish>
FORMULA void tile(const T* x, const Real* panel, long long row, long long column, Finish finish) {
  constexpr int L = LANES<V>, VECTORS = COLUMNS > L ? 2 : 1;
  constexpr int RUNS = (K + PRODUCT_RUN - 1) / PRODUCT_RUN, RUN = (K + RUNS - 1) / RUNS;
  constexpr int STRETCH = 16;  // runs that are simply added up, which is cheaper than carrying each
  V sums[ROWS][2], recent[ROWS][2] = {}, totals[ROWS][2] = {};
  x += row * STRIDE;
  for (int run = 0; run < RUNS; ++run) {
#pragma GCC unroll 12
    for (int i = 0; i < ROWS; ++i) sums[i][0] = sums[i][1] = V{};
    for (const T* const stop = x + smaller(K - run * RUN, RUN); x < stop; ++x, panel += VECTORS * L) {
      const V left = load(panel), right = load(panel + (VECTORS - 1) * L);
#pragma GCC unroll 12
      for (int i = 0; i < ROWS; ++i) {
        const V value = splat<V>(widen(x[i * (long long)STRIDE]));
        sums[i][0] = multiply_add(value, left, sums[i][0]);
        if constexpr (VECTORS == 2) sums[i][1] = multiply_add(value, right, sums[i][1]);
      }
    }
    if constexpr (RUNS > 1)
#pragma GCC unroll 12
      for (int e = 0; e < ROWS * VECTORS; ++e) recent[e % ROWS][e / ROWS] += sums[e % ROWS][e / ROWS];
    if (RUNS > STRETCH && run % STRETCH == STRETCH - 1)
      for (int e = 0; e < ROWS * VECTORS; ++e) carry(totals[e % ROWS][e / ROWS], recent[e % ROWS][e / ROWS]);
  }
#pragma GCC unroll 12
  for (int i = 0; i < ROWS; ++i) {
    for (int j = 0; RUNS > 1 && j < VECTORS; ++j) sums[i][j] = RUNS > STRETCH ? totals[i][j] + recent[i][j] : recent[i][j];
    finish(row + i, column, sums[i][0], VECTORS == 2 ? L : COLUMNS);
    if constexpr (VECTORS == 2) finish(row + i, column + L, sums[i][1], COLUMNS - L);
  }
}

template <class V, int K, int STRIDE, int COLUMNS, class T, class Real, class Finish>
FORMULA void panel(const T* x, long long rows, const Real* weights, long long column, Finish finish) {
  constexpr int ROWS = COLUMNS > LANES<V> ? 6 : 12;  // twelve of the sixteen registers
  long long row = 0;
  for (; row + ROWS <= rows; row += ROWS) tile<V, K, STRIDE, ROWS, COLUMNS>(x, weights + column * K, row, column, finish);
  for (; row < rows; ++row) tile<V, K, STRIDE, 1, COLUMNS>(x, weights + column * K, row, column, finish);
}

// Columns [column, end) of x (rows x K, rows STRIDE apart) times the weights (K x N).
template <class V, int K, int STRIDE, int N, class T, class Real, class Finish>
static __attribute__((noinline)) void layer(
    const T* x, long long rows, const Real* weights, long long column, long long end, Finish finish) {
  constexpr int WIDTH = 2 * LANES<V>;
  if constexpr (N >= WIDTH)
    for (; column + WIDTH <= end; column += WIDTH) panel<V, K, STRIDE, WIDTH>(x, rows, weights, column, finish);
  if constexpr (N % WIDTH != 0)
    if (column < end) panel<V, K, STRIDE, N % WIDTH>(x, rows, weights, column, finish);
}
