// Winograd's F(4, 3) gives four results of three taps from six products, where the definition takes twelve.
// It evaluates both as polynomials at 0, +-NEAR, +-FAR and infinity, multiplies there, and interpolates.
// In two dimensions, 36 products stand for 144. These points round less than the usual 1 and 2.
constexpr float NEAR = 0.625f;
constexpr float FAR = 1.5f;

FORMULA void transform_input(const Floats (&d)[6], Floats* to, long long step) {
  constexpr float A = NEAR * NEAR, B = FAR * FAR;
  const Floats near_even = d[4] - B * d[2], near_odd = d[3] - B * d[1], far_even = d[4] - A * d[2], far_odd = d[3] - A * d[1];
  to[0] = A * B * d[0] + (d[4] - (A + B) * d[2]);
  to[step] = near_even + NEAR * near_odd, to[2 * step] = near_even - NEAR * near_odd;
  to[3 * step] = far_even + FAR * far_odd, to[4 * step] = far_even - FAR * far_odd;
  to[5 * step] = A * B * d[1] + (d[5] - (A + B) * d[3]);
}
FORMULA void transform_taps(Floats g0, Floats g1, Floats g2, Floats* to, long long step) {
  const Floats near = g0 + NEAR * NEAR * g2, far = g0 + FAR * FAR * g2;
  to[0] = g0, to[5 * step] = g2;
  to[step] = near + NEAR * g1, to[2 * step] = near - NEAR * g1;
  to[3 * step] = far + FAR * g1, to[4 * step] = far - FAR * g1;
}
FORMULA void transform_output(const Floats* m, long long from_step, Floats* to, long long step) {
  constexpr double A = NEAR, B = FAR, P = 0.5 / (A * A * (A * A - B * B)), Q = 0.5 / (B * B * (B * B - A * A));
  const Floats m1 = m[from_step], m2 = m[2 * from_step], m3 = m[3 * from_step], m4 = m[4 * from_step];
  const Floats near_even = m1 + m2, near_odd = m1 - m2, far_even = m3 + m4, far_odd = m3 - m4;
  to[0] = float(1 / (A * A * B * B)) * m[0] + (float(P) * near_even + float(Q) * far_even);
  to[step] = float(P * A) * near_odd + float(Q * B) * far_odd;
  to[2 * step] = float(P * A * A) * near_even + float(Q * B * B) * far_even;
  to[3 * step] = float(P * A * A * A) * near_odd + (float(Q * B * B * B) * far_odd + m[5 * from_step]);
}

// A tile is four results wide, and as high if TALL. Channels go in chunks of CHUNK, and panels are two vectors wide.
template <bool TALL, int CHUNK> struct Winograd {
  static constexpr int HIGH = TALL ? 6 : 1, POINTS = 6 * HIGH, TAPS = TALL ? 9 : 3, RESULTS = TALL ? 16 : 4;
  static constexpr long long ROWS[] = {0, CHUNK, 2 * CHUNK, 3 * CHUNK, 4 * CHUNK, 5 * CHUNK};
  const long long* starts;  // of the tiles in what is staged
  long long tiles, line;    // `line` is the distance from one staged row to the next

  // A pitch of an odd number of cache lines spreads the points over the cache's sets.
  long long input_pitch() const { return tiles * CHUNK + 16; }
  long long sum_pitch() const { return (tiles | 1) * 16; }

  // A chunk of staged pixels becomes `inputs`, which is (point, tile, channel).
  __attribute__((noinline)) void transform(const float* staged, long long channels, float* inputs) const {
    const long long pitch = input_pitch() / 8;
    for (long long tile = 0; tile < tiles; ++tile)
      for (int c = 0; c < channels; c += 8) {
        const float* const x = staged + starts[tile] + c;
        Floats* const to = (Floats*)(inputs + tile * CHUNK + c);
        Floats across[HIGH][6], d[6];
        for (int i = 0; i < HIGH; ++i) {
          for (int j = 0; j < 6; ++j) d[j] = load(x + i * line + j * CHUNK);
          TALL ? transform_input(d, across[i], 1) : transform_input(d, to, pitch);
        }
        for (int j = 0; TALL && j < 6; ++j) {
          for (int i = 0; i < HIGH; ++i) d[i] = across[i][j];
          transform_input(d, to + j * pitch, 6 * pitch);
        }
      }
  }

  // sums (+)= inputs @ weights at each point. The weights are (tap, channel, lane), and are transformed here, a
  // row of points at a time: transformed ahead, they would take four times the memory, and be slower to fetch.
  __attribute__((noinline)) void multiply(const float* inputs, const float* weights, long long channels, float* sums, bool add) const {
    constexpr int TAP = 2 * CHUNK, PITCH = TAP + 2;  // in vectors
    constexpr float AT[] = {0, NEAR, -NEAR, FAR, -FAR};
    alignas(64) Floats points[6 * PITCH];
    const float* ahead = weights + TAPS * TAP * 8;
    const float* const last = ahead + TAPS * TAP * 8;
    for (int i = 0; i < HIGH; ++i) {
      const Floats* const g = (const Floats*)weights + (i == 5 ? 6 * TAP : 0);
      if (i == 0 || i == 5)
        for (long long e = 0; e < 2 * channels; ++e) transform_taps(g[e], g[e + TAP], g[e + 2 * TAP], points + e, PITCH);
      else
        for (long long e = 0; e < 2 * channels; ++e) {
          const auto column = [&](int j) INLINE { return g[e + j * TAP] + AT[i] * (g[e + (j + 3) * TAP] + AT[i] * g[e + (j + 6) * TAP]); };
          transform_taps(column(0), column(1), column(2), points + e, PITCH);
        }
      for (int j = 0; j < 6; ++j)
        for (long long tile = 0; tile < tiles; ahead += ahead < last ? CHUNK * 4 : 0)
          tile += next_tile<2, false>(tiles - tile, inputs + (i * 6 + j) * input_pitch() + tile * CHUNK, ROWS, nullptr,
              (const float*)(points + j * PITCH), channels, sums + (i * 6 + j) * sum_pitch() + tile * 16, add, ahead);
    }
  }

  // One vector of a tile's results, row after row. Returns zeros, unless one of them isn't finite.
  __attribute__((noinline)) Floats interpolate(const float* sums, Floats* results) const {
    const long long pitch = sum_pitch() / 8;
    Floats down[4][6], probes[4] = {};
    if constexpr (TALL) {
      for (int j = 0; j < 6; ++j) transform_output((const Floats*)sums + j * pitch, 6 * pitch, &down[0][j], 6);
      for (int i = 0; i < 4; ++i) transform_output(down[i], 1, results + 4 * i, 1);
    } else {
      transform_output((const Floats*)sums, pitch, results, 1);
    }
    for (int e = 0; e < RESULTS; ++e) probes[e % 4] += results[e] * 0;
    return (probes[0] + probes[1]) + (probes[2] + probes[3]);
  }

  // The same sums by the definition, one for each result in place of each point.
  __attribute__((noinline, cold)) void multiply_directly(const float* staged, const float* weights, long long channels, float* sums, bool add) const {
    for (int e = 0; e < RESULTS; ++e)
      for (int tap = 0; tap < TAPS; ++tap)
        for (long long tile = 0; tile < tiles;)
          tile += next_tile<2, false>(tiles - tile, staged + (e / 4 + tap / 3) * line + (e % 4 + tap % 3) * CHUNK, starts + tile, nullptr,
              weights + tap * CHUNK * 16, channels, sums + e * sum_pitch() + tile * 16, add || tap > 0, weights);
  }
};
