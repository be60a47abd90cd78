{# Part of vector.h. tests/compile/test_functions.py holds each function to its error, in units in the last place. #}
// The functions of scalar.h, on vectors. For doubles, most call the C library for each lane.
{% for name in "exponential", "exp_minus_one", "logarithm", "hyperbolic_tangent", "error_function" %}
FORMULA Doubles {{ name }}(Doubles v) {
  for (int k = 0; k < 4; ++k) v[k] = {{ name }}(v[k]);
  return v;
}
{% endfor %}
{% for name in "inverse_tan", "inverse_sinh", "rounded_down", "rounded_up" %}
template <class V> FORMULA V {{ name }}(V v) {
  for (int k = 0; k < LANES<V>; ++k) v[k] = {{ name }}(v[k]);
  return v;
}
{% endfor %}
{% for name in "raised", "truncated_mod" %}
template <class V> FORMULA V {{ name }}(V a, V b) {
  for (int k = 0; k < LANES<V>; ++k) a[k] = {{ name }}(a[k], b[k]);
  return a;
}
{% endfor %}

typedef unsigned FloatBits __attribute__((vector_size(32)));
typedef unsigned long long DoubleBits __attribute__((vector_size(32)));
typedef int Ints __attribute__((vector_size(32)));
FORMULA Floats magnitude(Floats v) { return Floats(FloatBits(v) & 0x7fffffff); }
FORMULA Doubles magnitude(Doubles v) { return Doubles(DoubleBits(v) & 0x7fffffffffffffff); }
FORMULA Floats with_sign_of(Floats v, Floats sign) { return Floats((FloatBits(v) & 0x7fffffff) | (FloatBits(sign) & 0x80000000)); }
{% for V, suffix in ("Floats", "ps256"), ("Doubles", "pd256") %}
{% for name, instruction, test in ("at_least", "max", "<"), ("at_most", "min", ">") %}
FORMULA {{ V }} {{ name }}({{ V }} v, {{ V }} bound) {
#ifdef __AVX__
  return __builtin_ia32_{{ instruction }}{{ suffix }}(bound, v);  // gives its second operand if either is NaN
#else
  return v {{ test }} bound ? bound : v;
#endif
}
{% endfor %}
FORMULA {{ V }} square_root({{ V }} v) {
#ifdef __AVX__
  asm("vsqrt{{ suffix[:2] }} %0, %0" : "+x"(v));  // a loop would stay scalar wherever sqrt may set errno
#else
  for (int k = 0; k < LANES<{{ V }}>; ++k) v[k] = square_root(v[k]);
#endif
  return v;
}
{% endfor %}

// c0 + x * (c1 + x * (c2 + ...)). The coefficients below are minimax fits.
template <class... Rest> FORMULA Floats horner(Floats x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat<Floats>(c0);
  else return c0 + x * horner(x, rest...);
}
// x = n ln 2 + r, with n whole and |r| <= ln 2 / 2, so that exp(x) = 2^n exp(r).
struct Reduced { Floats r; FloatBits exponent; };
// The low bits of `exponent` are n + bias. ln 2 comes in two parts, and n times the first is exact (Cody and Waite).
FORMULA Reduced reduced_by_ln2(Floats x, int bias) {
  const float rounder = 0x1.8p23f + bias;  // floats this large are whole numbers
  const Floats sum = x * 1.44269504f + rounder, n = sum - rounder;
  return {x - n * 0.693145752f - n * 1.42860677e-6f, FloatBits(sum)};
}
FORMULA Floats small_exp_minus_one(Floats r) {
  return r + r * r * horner(r, 0.49999997f, 0.16666543f, 0.0416672f, 0.008366545f, 0.0013882533f);
}
FORMULA Floats exponential(Floats v) {
  const auto [r, exponent] = reduced_by_ln2(at_most(at_least(v, splat<Floats>(-105.f)), splat<Floats>(89.f)), 2 * 127);
  const FloatBits half = exponent >> 1;  // 2^n as two factors, so that the product overflows and underflows as it should
  return (1 + small_exp_minus_one(r)) * Floats(half << 23) * Floats((exponent - half) << 23);
}
// For v up to 88.
FORMULA Floats exp_minus_one(Floats v) {
  const auto [r, exponent] = reduced_by_ln2(at_least(v, splat<Floats>(-20.f)), 127);
  const Floats scale = Floats(exponent << 23);
  return scale * small_exp_minus_one(r) + (scale - 1);
}
// 1 / (1 + exp(-v)), with 2^-32 times each term: exp then can't overflow before the result has underflowed.
FORMULA Floats sigmoid(Floats v) {
  const auto [r, exponent] = reduced_by_ln2(-at_most(at_least(v, splat<Floats>(-105.f)), splat<Floats>(20.f)), 127 - 32);
  const Floats exp_r = horner(r, 1.f, 0.9999997f, 0.49999148f, 0.16667637f, 0.041898143f, 0.008290302f);
  return 0x1p-32f / (0x1p-32f + Floats(exponent << 23) * exp_r);
}
FORMULA Floats hyperbolic_tangent(Floats v) {
  const Floats e = exp_minus_one(-2 * magnitude(v));
  return with_sign_of(e / (e + 2), v);
}
FORMULA Floats error_function(Floats v) {
  const Floats x = at_most(magnitude(v), splat<Floats>(4.f));  // from 4 on, the result rounds to 1
  const Floats small = x + x * horner(x * x, 0.12837912f, -0.37612325f, 0.1128018f, -0.026711293f, 0.0049175285f, -0.0005631322f);
  const Floats log_erfc = horner(x, -0.0026188896f, -1.1176223f, -0.6542388f, -0.088800535f, 0.0148321f, -0.0011572524f);
  return with_sign_of(x < 1 ? small : exp_minus_one(log_erfc), v);
}
// v = 2^n (1 + f), with 1 + f within a factor sqrt(2) of 1. Then log(1 + f) = 2 atanh(s), where s = f / (2 + f).
FORMULA Floats logarithm(Floats v) {
  const Ints subnormal = v < 0x1p-126f;
  const FloatBits bits = FloatBits(subnormal ? v * 0x1p23f : v);
  const Ints exponent = Ints(bits - 0x3f3504f3) >> 23;  // that is sqrt(1/2)
  const Floats n = __builtin_convertvector(exponent - (subnormal & 23), Floats);
  const Floats f = Floats(bits - (FloatBits(exponent) << 23)) - 1, s = f / (2 + f), z = s * s;
  const Floats correction = s * (f - z * horner(z, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9));
  const Floats result = n * 0.693145752f + (f - (correction - n * 1.42860677e-6f));
  const Floats infinity = splat<Floats>(__builtin_inff());
  return v == 0 ? -infinity : v < 0 ? splat<Floats>(__builtin_nanf("")) : v < infinity ? result : v;
}
