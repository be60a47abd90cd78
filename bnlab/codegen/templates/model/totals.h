// Half of a vector's lanes, as doubles. GCC would take the upper half apart lane by lane.
template <int HALF> FORMULA Doubles half_as_doubles(Floats v) {
#ifdef __AVX__
  typedef float Four __attribute__((vector_size(16)));
  Four four;
  Doubles wide;
  if constexpr (HALF == 0) four = read_bytes<Four>(&v);
  else asm("vextractf128 $1, %1, %0" : "=x"(four) : "x"(v));
  asm("vcvtps2pd %1, %0" : "=x"(wide) : "x"(four));
  return wide;
#else
  return Doubles{v[4 * HALF], v[4 * HALF + 1], v[4 * HALF + 2], v[4 * HALF + 3]};
#endif
}
// Running results, one in each lane. Sums are doubles, so that rounding doesn't build up.
struct LaneSums {
  Doubles low = {}, high = {};
  INLINE void add(Floats v) { low += half_as_doubles<0>(v), high += half_as_doubles<1>(v); }
  INLINE void add(double v) { low[0] += v; }
  INLINE Floats each(double divisor) const {
    const Doubles a = low / divisor, b = high / divisor;
    return Floats{float(a[0]), float(a[1]), float(a[2]), float(a[3]), float(b[0]), float(b[1]), float(b[2]), float(b[3])};
  }
  INLINE float all(double divisor) const { return lane_sum(low + high) / divisor; }
};
// NaN wins.
template <class V, class Real> struct LaneMaxima {
  V top = splat<V>(Real(-(1e308 * 10)));
  INLINE void add(V v) { top = v == v ? at_least(top, v) : v; }
  INLINE void add(Real v) { add(splat<V>(v)); }
  INLINE V each() const { return top; }
  INLINE Real all() const {
    Real result = top[0];
    for (int k = 1; k < LANES<V>; ++k) result = top[k] > result || top[k] != top[k] ? top[k] : result;
    return result;
  }
};
