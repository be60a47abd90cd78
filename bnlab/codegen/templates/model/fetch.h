// Reads up to one vector: `count` values, `stride` apart. The tests fold where both are constant.
template <class V, class T> FORMULA V fetch(const T* p, long long stride, long long count) {
  if constexpr (sizeof(widen(*p)) == sizeof(V{}[0]))
    if (stride == 1) return count == LANES<V> ? load(p) : load_part(p, count);
  V v = {};
  if (stride == 0) return splat<V>(decltype(+v[0])(widen(*p)));
  const auto at = [&](int k) { return decltype(+v[0])(widen(p[k * stride])); };
  if constexpr (sizeof v[0] == 4)  // as one expression, which stays in registers
    if (count == 8) return V{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  for (int k = 0; k < count; ++k) v[k] = widen(p[k * stride]);
  return v;
}
// Writes the first `count` lanes of a vector.
template <class T, class V> FORMULA void put(T* p, V v, long long count) {
  count == LANES<V> ? store(p, v) : store_part(p, v, count);
}
#define INLINE __attribute__((always_inline))
