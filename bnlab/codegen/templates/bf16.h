{% if target == "cuda" %}
FORMULA float widen(__nv_bfloat16 v) { return __bfloat162float(v); }
template <> struct Stored<__nv_bfloat16> {
  static FORMULA __nv_bfloat16 from(float v) { return __float2bfloat16_rn(v); }
};
{% else %}
struct __nv_bfloat16 { unsigned short bits; };

// A bfloat16 is the top half of a float. This rounds it to nearest, ties to even.
template <class Bits> FORMULA Bits rounded(Bits bits) { return bits + 0x7fff + (bits >> 16 & 1); }
// Clears a NaN's low bits, which rounding could carry up until the NaN became a number.
template <class V> FORMULA V plain_nan(V v) { return v == v ? v : __builtin_nanf("") - V{}; }
FORMULA float plain_nan(float v) {  // with a mask, which GCC vectorises more readily than a choice
  const unsigned nan = -unsigned(v != v);
  return same_bits<float>((same_bits<unsigned>(v) & ~nan) | (0x7fc00000u & nan));
}

FORMULA float widen(__nv_bfloat16 v) { return same_bits<float>(unsigned(v.bits) << 16); }
template <> struct Stored<__nv_bfloat16> {
  FORMULA __nv_bfloat16 from(float v) { return {(unsigned short)(rounded(same_bits<unsigned>(plain_nan(v))) >> 16)}; }
};
{% endif %}
