// The matrix product under every convolution. A panel is the weights of a few vectors of output channels.

// sums (+)= a @ panel, for ROWS rows. Row i is a[starts[i] + k] for k < depth, or if it is SCATTERED,
// a[starts[i] + offsets[k]]. Meanwhile the weights from `ahead` on are fetched into the cache.
template <int ROWS, int VECTORS, bool SCATTERED, class Real>
SHARED void register_tile(const Real* a, const long long* starts, const int* offsets, const Real* panel, long long depth,
                          Real* sums, bool add, const Real* ahead) {
  using V = decltype(load(a));
  constexpr int L = LANES<V>;
  const Real* row[ROWS];
  V sum[ROWS][VECTORS];
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; ++i) {
    row[i] = a + starts[i];
    asm("" : "+r"(row[i]));  // keeps a register for each row
#pragma GCC unroll 3
    for (int j = 0; j < VECTORS; ++j) sum[i][j] = V{};
  }
  const auto step = [&](long long k) INLINE {
    const long long at = SCATTERED ? offsets[k] : k;
    V weights[VECTORS];
#pragma GCC unroll 3
    for (int j = 0; j < VECTORS; ++j, panel += L) weights[j] = load(panel);
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; ++i) {
      const V value = splat<V>(row[i][at]);
#pragma GCC unroll 3
      for (int j = 0; j < VECTORS; ++j) sum[i][j] = multiply_add(value, weights[j], sum[i][j]);
    }
  };
  long long k = 0;
  for (; k + 4 <= depth; k += 4, ahead += 2 * L) {
    __builtin_prefetch(ahead, 0, 2);
    step(k), step(k + 1), step(k + 2), step(k + 3);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) step(k);
#pragma GCC unroll 12
  for (int e = 0; add && e < ROWS * VECTORS; ++e) sum[e / VECTORS][e % VECTORS] += load(sums + e * L);
#pragma GCC unroll 12
  for (int e = 0; e < ROWS * VECTORS; ++e) store(sums + e * L, sum[e / VECTORS][e % VECTORS]);
}

// The same for the next of `rows` rows that are left. Returns how many it took: twelve sums fill the registers,
// and the last two tiles share their rows evenly, since a thin tile waits for its own results.
template <int VECTORS, bool SCATTERED, class... Arguments> FORMULA int next_tile(long long rows, Arguments... arguments) {
  constexpr int MOST = VECTORS == 3 ? 4 : 6;
  if (rows >= 2 * MOST - 2 || rows == MOST) return register_tile<MOST, VECTORS, SCATTERED>(arguments...), MOST;
  switch (rows > MOST ? (rows + 1) / 2 : rows) {
    case 1: return register_tile<1, VECTORS, SCATTERED>(arguments...), 1;
    case 2: return register_tile<2, VECTORS, SCATTERED>(arguments...), 2;
    case 3: return register_tile<3, VECTORS, SCATTERED>(arguments...), 3;
    case 4: return register_tile<4, VECTORS, SCATTERED>(arguments...), 4;
    default: return register_tile<MOST - 1, VECTORS, SCATTERED>(arguments...), MOST - 1;
  }
}

// Over very many runs, even their totals would drift. Those are kept `apart` values after the sums.
template <class Real> RARE void carry_run(Real* sums, int vectors, long long apart, bool first, bool last) {
  using V = decltype(load(sums));
  for (; vectors--; sums += LANES<V>) {
    V total = first ? V{} : load(sums + apart), run = load(sums);
    carry(total, run);
    store(sums + apart, total), store(sums, last ? total + run : run);
  }
}

// Multiplies `rows` rows by a panel. finish(row, height, sums) gets the results of each tile as they come.
// The depth goes in runs, so that a run of the panel stays in the first cache and rounding doesn't build up.
template <int VECTORS, bool SCATTERED, class Real, class Finish>
FORMULA void multiply_panel(const Real* a, const long long* starts, long long rows, const int* offsets, const Real* panel,
                            long long depth, Real* sums, Finish finish) {
  constexpr int WIDTH = VECTORS * 32 / sizeof(Real), RUN = PRODUCT_RUN;
  for (long long front = 0; front == 0 || front < depth; front += RUN) {
    const long long run = smaller(depth - front, RUN);
    const Real* const weights = panel + front * WIDTH;
    long long fetched = 0;
    for (long long row = 0; row < rows; fetched = smaller(fetched + run * 16 / sizeof(Real), run * WIDTH)) {
      Real* const own = sums + (depth > RUN ? row * WIDTH : 0);
      const int height = next_tile<VECTORS, SCATTERED>(rows - row, a + (SCATTERED ? 0 : front), starts + row,
          SCATTERED ? offsets + front : offsets, weights, run, own, front > 0, weights + run * WIDTH + fetched);
      if (depth > 32 * RUN) carry_run(own, height * VECTORS, rows * WIDTH, front == 0, front + run == depth);
      if (front + run == depth) finish(row, height, own);
      row += height;
    }
  }
}
