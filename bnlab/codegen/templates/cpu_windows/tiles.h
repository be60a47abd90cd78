// The matrix product under every convolution. A panel is the weights of a few vectors of output channels.

// sum = a @ panel, for ROWS rows. Row i is a[starts[i] + k] for k < depth, or if it is SCATTERED,
// a[starts[i] + offsets[k]]. Meanwhile the weights from `ahead` on are fetched into the cache.
template <bool SCATTERED, int ROWS, int VECTORS, class V, class Real>
FORMULA void sum_in_registers(V (&sum)[ROWS][VECTORS], const Real* a, const long long* starts, const int* offsets,
                              const Real* panel, long long depth, const Real* ahead) {
  constexpr int L = LANES<V>;
  const Real* row[ROWS];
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
}

// The same into memory: sums (+)= a @ panel.
template <int ROWS, int VECTORS, bool SCATTERED, class Real>
SHARED void register_tile(const Real* a, const long long* starts, const int* offsets, const Real* panel, long long depth,
                          Real* sums, bool add, const Real* ahead) {
  constexpr int L = 32 / sizeof(Real);
  decltype(load(a)) sum[ROWS][VECTORS];
  sum_in_registers<SCATTERED>(sum, a, starts, offsets, panel, depth, ahead);
  if (add)
#pragma GCC unroll 12
    for (int e = 0; e < ROWS * VECTORS; ++e) sum[e / VECTORS][e % VECTORS] += load(sums + e * L);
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

// Multiplies `rows` rows by a panel. finish(row, vector, sums) gets the results of each tile as they come.
// The depth goes in runs, so that a run of the panel stays in the first cache and rounding doesn't build up.
// A SHALLOW product has one run, and so short that its tiles are finished straight from their registers.
template <int VECTORS, bool SCATTERED, bool SHALLOW, class Real, class Finish>
FORMULA void multiply_panel(const Real* a, const long long* starts, long long rows, const int* offsets, const Real* panel,
                            long long depth, Real* sums, Finish finish) {
  constexpr int L = 32 / sizeof(Real), WIDTH = VECTORS * L, RUN = PRODUCT_RUN, MOST = VECTORS == 3 ? 4 : 6;
  long long first = 0;
  if constexpr (SHALLOW)
    for (const Real* ahead = panel + depth * WIDTH; rows - first >= 2 * MOST - 2 || rows - first == MOST; first += MOST) {
      decltype(load(a)) sum[MOST][VECTORS];
      sum_in_registers<SCATTERED>(sum, a, starts + first, offsets, panel, depth, ahead);
      ahead += first < 2 * VECTORS * MOST ? depth * L / 2 : 0;
#pragma GCC unroll 12
      for (int e = 0; e < MOST * VECTORS; ++e) finish(first + e % MOST, e / MOST, sum[e % MOST][e / MOST]);
    }
  for (long long front = 0; front == 0 || front < depth; front += RUN) {
    const long long run = smaller(depth - front, RUN);
    const Real* const weights = panel + front * WIDTH;
    long long fetched = 0;
    for (long long row = first; row < rows; fetched = smaller(fetched + run * 16 / sizeof(Real), run * WIDTH)) {
      Real* const own = sums + (depth > RUN ? row * WIDTH : 0);
      const int height = next_tile<VECTORS, SCATTERED>(rows - row, a + (SCATTERED ? 0 : front), starts + row,
          SCATTERED ? offsets + front : offsets, weights, run, own, front > 0, weights + run * WIDTH + fetched);
      if (depth > 32 * RUN) carry_run(own, height * VECTORS, rows * WIDTH, front == 0, front + run == depth);
      // A vector of channels at a time, so that their constants are loaded once.
      if (front + run == depth)
#pragma GCC unroll 1
        for (int j = 0; j < VECTORS; ++j)
#pragma GCC unroll 1
          for (int i = 0; i < height; ++i) finish(row + i, j, load(own + i * WIDTH + j * L));
      row += height;
    }
  }
}
