// cuda_fp16.h and cuda_bf16.h, in integer arithmetic: older compilers have no 16-bit float.
namespace emu {
// The nearest number (ties to even) with `M` bits of mantissa and 15 - M of exponent.
template <int M> __attribute__((no_instrument_function)) unsigned short narrow(double value) {
  constexpr int BIAS = (1 << (14 - M)) - 1, INFINITE = (2 * BIAS + 1) << M;
  const u64 raw = bits<u64>(value), mantissa = (raw & ((1ull << 52) - 1)) | 1ull << 52;
  const int sign = raw >> 63 << 15, exponent = int(raw >> 52 & 0x7ff) - 1023 + BIAS;
  if (value != value) return 0x7fff;
  if (exponent > 2 * BIAS) return sign | INFINITE;
  if (exponent < -M) return sign;
  const int drop = 52 - M + (exponent < 1 ? 1 - exponent : 0);
  const u64 kept = (mantissa + (1ull << (drop - 1)) - 1 + (mantissa >> drop & 1)) >> drop;
  return sign | (kept + (exponent < 1 ? 0 : (exponent - 1) << M));  // a carry runs on into the exponent
}

template <int M> __attribute__((no_instrument_function)) float widen(unsigned short raw) {
  if (M == 7) return bits<float>(unsigned(raw) << 16);
  const unsigned rest = raw & 0x7fff;
  const float size = rest < 0x400 ? rest * 0x1p-24f : bits<float>((rest << 13) + ((rest < 0x7c00 ? 112 : 224) << 23));
  return raw >> 15 ? -size : size;
}
}  // namespace emu

#define EMU_ARITHMETIC(H, H2, op, name)                                      \
  EMU_INLINE H operator op(H a, H b) { return double(float(a)) op float(b); }    \
  EMU_INLINE H2 operator op(H2 a, H2 b) { return {a.x op b.x, a.y op b.y}; }     \
  EMU_INLINE H& operator op##=(H& a, H b) { return a = a op b; }             \
  EMU_INLINE H2& operator op##=(H2& a, H2 b) { return a = a op b; }          \
  EMU_INLINE H __h##name(H a, H b) { return a op b; }                            \
  EMU_INLINE H2 __h##name##2(H2 a, H2 b) { return a op b; }
#define EMU_COMPARISON(H, op, name)                                  \
  EMU_INLINE bool operator op(H a, H b) { return float(a) op float(b); } \
  EMU_INLINE bool __h##name(H a, H b) { return a op b; }
#define EMU_HALF_MATH(H, H2, name, function)               \
  EMU_INLINE H h##name(H x) { return function(float(x)); }     \
  EMU_INLINE H2 h2##name(H2 v) { return {h##name(v.x), h##name(v.y)}; }

#define EMU_HALF(H, H2, name, M)                                                              \
  struct H {                                                                                  \
    unsigned short raw;                                                                       \
    H() = default;                                                                            \
    template <class T, class = decltype(emu::number(T()))> EMU_INLINE H(T value) : raw(emu::narrow<M>(value)) {} \
    EMU_INLINE operator float() const { return emu::widen<M>(raw); }                          \
  };                                                                                          \
  struct alignas(4) H2 {                                                                      \
    H x, y;                                                                                   \
    EMU_ASSIGNMENT(H2)                                                                        \
    H2() = default;                                                                           \
    EMU_INLINE H2(H x, H y) : x(x), y(y) {}                                                              \
  };                                                                                          \
  template <> inline constexpr bool emu::shuffles<H> = true;                                  \
  template <> inline constexpr bool emu::shuffles<H2> = true;                                 \
  EMU_INLINE float __##name##2float(H x) { return x; }                                            \
  EMU_INLINE H __float2##name(float x) { return x; }                                              \
  EMU_INLINE H __float2##name##_rn(float x) { return x; }                                         \
  EMU_INLINE H __double2##name(double x) { return x; }                                            \
  EMU_INLINE H __int2##name##_rn(int x) { return x; }                                             \
  EMU_INLINE unsigned short __##name##_as_ushort(H x) { return x.raw; }                           \
  EMU_INLINE short __##name##_as_short(H x) { return x.raw; }                                     \
  EMU_INLINE H __ushort_as_##name(unsigned short x) { return emu::bits<H>(x); }                   \
  EMU_INLINE H __short_as_##name(short x) { return emu::bits<H>(x); }                             \
  EMU_INLINE H2 make_##name##2(H x, H y) { return {x, y}; }                                       \
  EMU_INLINE H2 __halves2##name##2(H x, H y) { return {x, y}; }                                   \
  EMU_INLINE H2 __##name##2##name##2(H x) { return {x, x}; }                                      \
  EMU_INLINE H2 __float2##name##2_rn(float x) { return {x, x}; }                                  \
  EMU_INLINE H2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                        \
  EMU_INLINE H2 __float22##name##2_rn(float2 v) { return {v.x, v.y}; }                            \
  EMU_INLINE float2 __##name##22float2(H2 v) { return {v.x, v.y}; }                               \
  EMU_INLINE H __low2##name(H2 v) { return v.x; }                                                 \
  EMU_INLINE H __high2##name(H2 v) { return v.y; }                                                \
  EMU_INLINE float __low2float(H2 v) { return v.x; }                                              \
  EMU_INLINE float __high2float(H2 v) { return v.y; }                                             \
  EMU_ARITHMETIC(H, H2, +, add) EMU_ARITHMETIC(H, H2, -, sub)                                 \
  EMU_ARITHMETIC(H, H2, *, mul) EMU_ARITHMETIC(H, H2, /, div)                                 \
  EMU_COMPARISON(H, ==, eq) EMU_COMPARISON(H, <, lt) EMU_COMPARISON(H, <=, le)                \
  EMU_COMPARISON(H, >, gt) EMU_COMPARISON(H, >=, ge)                                          \
  EMU_INLINE bool operator!=(H a, H b) { return !(a == b); }                                      \
  EMU_INLINE bool __hne(H a, H b) { return a < b || a > b; }                                      \
  EMU_INLINE H operator-(H x) { return -float(x); }                                               \
  EMU_INLINE H __hneg(H x) { return -x; }                                                         \
  EMU_INLINE H __habs(H x) { return fabsf(x); }                                                   \
  EMU_INLINE bool __hisnan(H x) { return x != x; }                                                \
  EMU_INLINE int __hisinf(H x) { return __builtin_isinf_sign(float(x)); }                         \
  EMU_INLINE H __hmax(H a, H b) { return fmaxf(a, b); }                                           \
  EMU_INLINE H __hmin(H a, H b) { return fminf(a, b); }                                           \
  EMU_INLINE H __hfma(H a, H b, H c) { return double(float(a)) * float(b) + float(c); }           \
  EMU_INLINE H2 __h2div(H2 a, H2 b) { return a / b; }                                             \
  EMU_INLINE H2 __hmax2(H2 a, H2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }              \
  EMU_INLINE H2 __hmin2(H2 a, H2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }              \
  EMU_INLINE H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  EMU_HALF_MATH(H, H2, sqrt, sqrtf) EMU_HALF_MATH(H, H2, rsqrt, rsqrtf) EMU_HALF_MATH(H, H2, rcp, __frcp_rn) \
  EMU_HALF_MATH(H, H2, exp, expf) EMU_HALF_MATH(H, H2, log, logf)                             \
  EMU_ATOMIC(atomicAdd, H, old + value) EMU_ATOMIC(atomicAdd, H2, old + value)

namespace emu {
void number(double);  // what a half can be made from
}
EMU_HALF(__half, __half2, half, 10)
EMU_HALF(__nv_bfloat16, __nv_bfloat162, bfloat16, 7)
typedef __half half;
typedef __half2 half2;
typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;
