{% if target == "cuda" %}
FORMULA float widen(__half v) { return __half2float(v); }
template <> struct Stored<__half> {
  static FORMULA __half from(float v) { return __float2half_rn(v); }
};
{% else %}
struct __half { unsigned short bits; };

FORMULA float widen(__half v) {
  const unsigned sign = (v.bits & 0x8000u) << 16, rest = (v.bits & 0x7fffu) << 13;
  if (rest >= 0x0f800000u) return same_bits<float>(sign | rest | 0x7f800000u);  // infinity or NaN
  if (rest >= 0x00800000u) return same_bits<float>(sign | (rest + (112u << 23)));
  return same_bits<float>(sign | same_bits<unsigned>((rest >> 13) * 0x1p-24f));  // subnormal
}
template <> struct Stored<__half> {
  FORMULA __half from(float v) {  // to nearest, ties to even
    const unsigned bits = same_bits<unsigned>(v), rest = bits & 0x7fffffffu;
    unsigned half;
    if (rest >= 0x47800000u) half = rest > 0x7f800000u ? 0x7e00u : 0x7c00u;
    else if (rest < 0x38800000u) half = same_bits<unsigned>(same_bits<float>(rest) + 0.5f) - 0x3f000000u;
    else half = (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1)) >> 13;
    return {(unsigned short)((bits >> 16 & 0x8000u) | half)};
  }
};
{% endif %}
