{% import "cpu_windows/parts.j2" as windows with context %}
// {{ title }}, by Winograd's method: transform the input, multiply at each point, and interpolate.
{{ windows.opening() }}
{{ windows.reader() }}
{{ windows.finisher() }}
  constexpr int CHUNK = {{ chunk }}, LAYERS = {{ layers }};  // each tap of an axis that isn't transformed is a layer
  using Method = Winograd<{{ "true" if tall else "false" }}, CHUNK>;
  box.list_taps(offsets, 1, CHUNK);
  const long long panels = ceil_div(outputs, 2 * L), chunks = ceil_div(channels, CHUNK);
  const long long width = axes[{{ axes | length - 1 }}].count{{ ", height = axes[%d].count" % (axes | length - 2) if tall else "" }};
{{ windows.each_box("panels", "CHUNK") }}
    const Method method{starts, tiles, {{ "offsets[3]" if tall else 0 }}};
    const long long block = Method::POINTS * method.input_pitch();
    const auto stage = [&](long long chunk) __attribute__((noinline)) {
      const long long front = chunk * CHUNK, taken = smaller(channels - front, CHUNK);
      {{ windows.stage("front", "taken", "CHUNK") | indent(6) }}
    };
    // use(part, its first staged value, its channels), for each layer of each chunk.
    const auto each_part = [&](bool staging, auto use) INLINE {
      for (long long chunk = 0; chunk < chunks; ++chunk) {
        if (staging) stage(chunk);
        for (int layer = 0; layer < LAYERS; ++layer)
          use(chunk * LAYERS + layer, staged + offsets[layer * Method::TAPS], smaller(channels - chunk * CHUNK, CHUNK));
      }
    };
    each_part(true, [&](long long part, const Real* from, long long taken) { method.transform(from, taken, inputs + part * block); });

    for (long long panel = begin; panel < stop; ++panel)
      // An infinity or a NaN would spoil its whole tile. If one shows, the panel is done again, by the definition.
      for (bool directly = false;; directly = true) {
        each_part(directly, [&](long long part, const Real* from, long long taken) {
          const Real* const taps = weights + (panel * chunks * LAYERS + part) * Method::TAPS * CHUNK * 2 * L;
          directly ? method.multiply_directly(from, taps, taken, sums, part > 0)
                   : method.multiply(inputs + part * block, taps, taken, sums, part > 0);
        });
        V probe = {}, results[Method::RESULTS];
        for (long long tile = 0; tile < tiles; ++tile) {
          const long long pixel = pixels[tile], across = smaller(width - pixel % width, 4);
          const long long down = {{ "smaller(height - pixel / width % height, 4)" if tall else 1 }};
          for (long long j = 0, column = panel * 2 * L; j < 2 && column < outputs; ++j, column += L) {
            const Real* const own_sums = sums + (tile * 2 + j) * L;
            if (!directly) probe += method.interpolate(own_sums, results);
            for (int e = 0; directly && e < Method::RESULTS; ++e) results[e] = load(own_sums + e * method.sum_pitch());
            const auto each = [&](long long count) INLINE {
#pragma GCC unroll 1
              for (long long i = 0; i < down; ++i)
#pragma GCC unroll 1
                for (long long k = 0; k < across; ++k) finish(pixel + i * width + k, column, count, results[i * 4 + k]);
            };
            {{ windows.by_count("each", "outputs", output_tail) }}
          }
        }
        if (lane_sum(probe) == 0) break;
      }
  }
}
