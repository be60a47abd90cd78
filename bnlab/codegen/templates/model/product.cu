{% import "model/parts.j2" as parts with context %}
// y = a @ b{{ ", then " ~ epilogue if epilogue }}, where a is {{ sizes.m }} x {{ sizes.k }} and b is {{ sizes.k }} x {{ sizes.n }}.
// A block makes a {{ tile }} x {{ tile }} tile from slices in shared memory; a thread keeps 4 x 4 sums.
{{ parts.opening() }}
  constexpr int TILE = {{ tile }}, DEPTH = 16;
  __shared__ Real a_slice[DEPTH][TILE + 1], b_slice[DEPTH][TILE + 1];  // the odd width avoids bank conflicts
  const long long m = {{ sizes.m }}, k = {{ sizes.k }}, n = {{ sizes.n }};
  const long long across = ceil_div(n, TILE), down = ceil_div(m, TILE), batch = blockIdx.x / (across * down);
  const long long top = blockIdx.x / across % down * TILE, left = blockIdx.x % across * TILE;
  const int tx = threadIdx.x % 16, ty = threadIdx.x / 16;
  Real sums[4][4] = {}, totals[4][4] = {};
  for (long long front = 0; front < k; front += DEPTH) {
    // Now and then, move the sums into the totals, so that a long product's rounding doesn't build up.
    if (k > PRODUCT_RUN && front % PRODUCT_RUN == 0) {
#pragma unroll
      for (int e = 0; e < 16; ++e) carry(totals[e / 4][e % 4], sums[e / 4][e % 4]);
    }
    // Load the next slices of a and b. Neighbouring threads load along whichever axis is contiguous.
    for (int e = threadIdx.x; e < TILE * DEPTH; e += {{ threads }}) {
      const int {{ "i = e / DEPTH, p = e % DEPTH" if a[2] == "1" else "i = e % TILE, p = e / TILE" }};
      const int {{ "j = e / DEPTH, q = e % DEPTH" if b[1] == "1" else "j = e % TILE, q = e / TILE" }};
      a_slice[p][i] = top + i < m && front + p < k ? widen(a[{{ a[0] }} + (top + i) * {{ a[1] }} + (front + p) * {{ a[2] }}]) : 0;
      b_slice[q][j] = left + j < n && front + q < k ? widen(b[{{ b[0] }} + (front + q) * {{ b[1] }} + (left + j) * {{ b[2] }}]) : 0;
    }
    __syncthreads();
    // Multiply the slices. Each value that was loaded once serves a whole row or column of the tile.
#pragma unroll
    for (int p = 0; p < DEPTH; ++p)
#pragma unroll
      for (int e = 0; e < 16; ++e) sums[e / 4][e % 4] += a_slice[p][ty + e / 4 * 16] * b_slice[p][tx + e % 4 * 16];
    __syncthreads();
  }
  // Finish each sum in a register, and store it.
#pragma unroll
  for (int e = 0; e < 16; ++e) {
    const long long i = top + ty + e / 4 * 16, row = batch * m + i, column = left + tx + e % 4 * 16;
    if (i >= m || column >= n) continue;
    V v = k > PRODUCT_RUN ? totals[e / 4][e % 4] + sums[e / 4][e % 4] : sums[e / 4][e % 4];
{{ parts.lines(statements, 4) }}    y[row * n + column] = narrow<{{ T }}>(v);
  }
}
