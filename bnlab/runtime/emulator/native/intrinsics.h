// What CUDA has beyond the C library: its own functions, and the intrinsics on bits and on rounding.
namespace emu::math {
// Computed in double, for `name` and `namef`.
#define EMU_WIDE(name, result)                            \
  EMU_SPARE double name(double x) { return result; }     \
  EMU_SPARE float name##f(float x) { return name(double(x)); } \
  EMU_SPARE float name(float x) { return name##f(x); }

// Reduces the argument exactly, so that whole numbers give 0 or 1.
inline double emu_sine_of_half_turns(double x, double quarter_turns) {
  const double rest = __builtin_remainder(x, 0.5), turns = __builtin_fmod(__builtin_fmod(x - rest, 2) * 2 + 4 + quarter_turns, 4);
  const double angle = 3.141592653589793 * rest;
  const double value = turns == 1 || turns == 3 ? __builtin_cos(angle) : __builtin_sin(angle);
  return turns < 2 ? value : 0 - value;
}
// Bisection, on a function that falls as x rises from -30 to 30, to the last bit.
inline double emu_solve_falling(double (*f)(double), double y, double lowest, double highest) {
  if (!(y > lowest && y < highest)) return y == lowest ? __builtin_inf() : y == highest ? -__builtin_inf() : __builtin_nan("");
  double low = -30, high = 30;
  for (double x = 0; x != low && x != high; x = (low + high) / 2) {
    if (f(x) == y) return x;
    (f(x) > y ? low : high) = x;
  }
  return low;
}
EMU_WIDE(sinpi, emu_sine_of_half_turns(x, 0)) EMU_WIDE(cospi, emu_sine_of_half_turns(x, 1))
EMU_WIDE(rcbrt, 1 / __builtin_cbrt(x))
EMU_WIDE(normcdf, __builtin_erfc(-x / __builtin_sqrt(2.0)) / 2)
EMU_WIDE(erfinv, emu_solve_falling([](double v) { return -__builtin_erf(v); }, -x, -1, 1))
EMU_WIDE(erfcinv, emu_solve_falling([](double v) { return __builtin_erfc(v); }, x, 0, 2))
EMU_WIDE(normcdfinv, -__builtin_sqrt(2.0) * erfcinv(2 * x))
#define EMU_NORMS(T, f)                                                                                  \
  EMU_INLINE T rhypot##f(T a, T b) { return 1 / __builtin_hypot(a, b); }                                 \
  EMU_INLINE T norm3d##f(T a, T b, T c) { return __builtin_hypot(__builtin_hypot(a, b), c); }            \
  EMU_INLINE T norm4d##f(T a, T b, T c, T d) { return __builtin_hypot(__builtin_hypot(a, b), __builtin_hypot(c, d)); } \
  EMU_INLINE T rnorm3d##f(T a, T b, T c) { return 1 / norm3d##f(a, b, c); }                              \
  EMU_INLINE T rnorm4d##f(T a, T b, T c, T d) { return 1 / norm4d##f(a, b, c, d); }                      \
  EMU_INLINE void sincospi##f(T x, T* s, T* c) { *s = sinpi(x), *c = cospi(x); }
EMU_NORMS(double, ) EMU_NORMS(float, f)

EMU_INLINE float __exp10f(float x) { return __builtin_powf(10, x); }
EMU_INLINE float __log10f(float x) { return __builtin_log10f(x); }
EMU_INLINE float __tanf(float x) { return __builtin_tanf(x); }
EMU_INLINE float __tanhf(float x) { return __builtin_tanhf(x); }
EMU_INLINE void __sincosf(float x, float* s, float* c) { *s = __builtin_sinf(x), *c = __builtin_cosf(x); }
EMU_INLINE double fdivide(double a, double b) { return a / b; }

// Directed rounding. `error` has the sign of the exact result less `nearest`, and `way` is that of the rounding.
EMU_INLINE float emu_directed(float nearest, double error, int way) {
  return error * (way ? way : -nearest) > 0 ? __builtin_nextafterf(nearest, error > 0 ? __builtin_inff() : -__builtin_inff()) : nearest;
}
// The exact a + b, where the sum of two doubles may itself round.
EMU_INLINE float emu_directed_sum(double a, double b, int way) {
  const double sum = emu_rounded(a + b), part = sum - a, lost = (a - (sum - part)) + (b - part);
  const float nearest = sum;
  return emu_directed(nearest, sum != nearest ? sum - nearest : lost, way);
}
#define EMU_DIRECTED(mode, way)                                                                              \
  EMU_INLINE float __double2float_##mode(double x) { return emu_directed_sum(x, -0.0, way); }                    \
  EMU_INLINE float __int2float_##mode(int x) { return __double2float_##mode(x); }                            \
  EMU_INLINE float __uint2float_##mode(unsigned x) { return __double2float_##mode(x); }                      \
  EMU_INLINE float __fadd_##mode(float a, float b) { return emu_directed_sum(a, b, way); }                       \
  EMU_INLINE float __fsub_##mode(float a, float b) { return emu_directed_sum(a, -b, way); }                      \
  EMU_INLINE float __fmul_##mode(float a, float b) { return __double2float_##mode(double(a) * b); }          \
  EMU_INLINE float __fmaf_##mode(float a, float b, float c) { return emu_directed_sum(double(a) * b, c, way); }  \
  EMU_INLINE float __fdiv_##mode(float a, float b) { return __double2float_##mode(double(a) / b); }          \
  EMU_INLINE float __frcp_##mode(float x) { return __fdiv_##mode(1, x); }                                    \
  EMU_INLINE float __fsqrt_##mode(float x) { return __double2float_##mode(__builtin_sqrt(x)); }
EMU_DIRECTED(rz, 0) EMU_DIRECTED(rd, -1) EMU_DIRECTED(ru, 1)
EMU_TO_INTEGER(double, int, int) EMU_TO_INTEGER(double, uint, unsigned)
EMU_TO_INTEGER(double, ll, long long) EMU_TO_INTEGER(double, ull, u64)
EMU_INLINE float __ull2float_rn(u64 x) { return x; }
EMU_INLINE double __int2double_rn(int x) { return x; }
EMU_INLINE double __uint2double_rn(unsigned x) { return x; }
EMU_INLINE double __ll2double_rn(long long x) { return x; }
EMU_INLINE double __ull2double_rn(u64 x) { return x; }

EMU_INLINE long long llmin(long long a, long long b) { return a < b ? a : b; }
EMU_INLINE long long llmax(long long a, long long b) { return a > b ? a : b; }
EMU_INLINE u64 ullmin(u64 a, u64 b) { return a < b ? a : b; }
EMU_INLINE u64 ullmax(u64 a, u64 b) { return a > b ? a : b; }
EMU_INLINE int __mul24(int a, int b) { return (long long)(int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8); }
EMU_INLINE long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }
EMU_INLINE int __hadd(int a, int b) { return ((long long)a + b) >> 1; }
EMU_INLINE int __rhadd(int a, int b) { return ((long long)a + b + 1) >> 1; }
EMU_INLINE unsigned __uhadd(unsigned a, unsigned b) { return (u64(a) + b) >> 1; }
EMU_INLINE unsigned __urhadd(unsigned a, unsigned b) { return (u64(a) + b + 1) >> 1; }
EMU_INLINE unsigned __sad(int a, int b, unsigned c) { return (a > b ? unsigned(a) - b : unsigned(b) - a) + c; }
EMU_INLINE unsigned __usad(unsigned a, unsigned b, unsigned c) { return (a > b ? a - b : b - a) + c; }
EMU_INLINE u64 __brevll(u64 x) {
  x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
  x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
  return __builtin_bswap64((x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f));
}
EMU_INLINE unsigned __brev(unsigned x) { return __brevll(x) >> 32; }
EMU_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= ((u64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
EMU_INLINE unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned n) { return (u64(high) << 32 | low) << umin(n, 32) >> 32; }
EMU_INLINE unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned n) { return (u64(high) << 32 | low) >> umin(n, 32); }
EMU_INLINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) { return __funnelshift_lc(low, high, n & 31); }
EMU_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return __funnelshift_rc(low, high, n & 31); }
#define EMU_DOT(T, Byte, Vector)                                                          \
  EMU_INLINE T __dp4a(T a, T b, T sum) {                                                  \
    for (int at = 0; at < 32; at += 8) sum += Byte(a >> at) * Byte(b >> at);              \
    return sum;                                                                           \
  }                                                                                       \
  EMU_INLINE T __dp4a(Vector a, Vector b, T sum) { return __dp4a(bits<T>(a), bits<T>(b), sum); }
EMU_DOT(int, (signed char), char4) EMU_DOT(unsigned, (unsigned char), uchar4)
}  // namespace emu::math

EMU_INLINE int __uni_sync(unsigned mask, int vote, EMU_LINE) {
  const unsigned votes = __ballot_sync(mask, vote, line), against = __ballot_sync(mask, !vote, line);
  return !votes || !against;
}
template <class T> EMU_INLINE unsigned __match_all_sync(unsigned mask, T value, int* same, EMU_LINE) {
  *same = __match_any_sync(mask, value, line) == __ballot_sync(mask, true, line);
  return *same ? mask : 0;
}
EMU_INLINE unsigned __activemask(EMU_LINE) { return emu::active_mask(line); }
