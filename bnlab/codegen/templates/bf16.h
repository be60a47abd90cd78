{% if target == "cuda" %}
FORMULA float widen(__nv_bfloat16 v) { return __bfloat162float(v); }
template <> struct Stored<__nv_bfloat16> {
  static FORMULA __nv_bfloat16 from(float v) { return __float2bfloat16_rn(v); }
};
{% else %}
struct __nv_bfloat16 { unsigned short bits; };

// A bfloat16 is the top half of a float. This rounds to nearest, ties to even, and keeps NaN.
template <class Bits, class Real> FORMULA Bits top_half(Real v) {
  const Bits bits = same_bits<Bits>(v);
  return (v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}
FORMULA float widen(__nv_bfloat16 v) { return same_bits<float>(unsigned(v.bits) << 16); }
template <> struct Stored<__nv_bfloat16> {
  FORMULA __nv_bfloat16 from(float v) { return {(unsigned short)top_half<unsigned>(v)}; }
};
{% endif %}
