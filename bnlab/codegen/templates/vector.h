// 32-byte vectors, which the compiler maps to AVX or to pairs of SSE or NEON registers.
#pragma GCC diagnostic ignored "-Wpsabi"  // no vector crosses a library's boundary
typedef float Floats __attribute__((vector_size(32)));
typedef double Doubles __attribute__((vector_size(32)));
template <class V> constexpr int LANES = sizeof(V) / sizeof(V{}[0]);

template <class V, class Real> FORMULA V splat(Real v) { return v - V{}; }  // v in every lane
FORMULA double lane_sum(Doubles v) { return (v[0] + v[2]) + (v[1] + v[3]); }
FORMULA double lane_sum(Floats v) { return lane_sum(Doubles{v[0], v[1], v[2], v[3]} + Doubles{v[4], v[5], v[6], v[7]}); }

{% include "vector_math.h" %}


template <class V> FORMULA V read_bytes(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
// A streaming store goes round the cache, and so saves reading the cache line that it overwrites.
// It needs an aligned address, and finish_streaming() before another thread reads it.
template <class V> FORMULA void write_bytes(void* to, V v, bool stream) {
#ifdef __AVX__
  if (stream) return (void)({ asm("vmovntps %1, %0" : "=m"(*(V*)to) : "x"(v)); });
#endif
  __builtin_memcpy(to, &v, sizeof v);
}
FORMULA bool can_stream(const void* to) { return (unsigned long long)to % 64 == 0; }
FORMULA void finish_streaming([[maybe_unused]] bool stream) {
#ifdef __AVX__
  if (stream) asm volatile("sfence" ::: "memory");
#endif
}

template <class T> FORMULA void prefetch(const T* p, long long count) {
  for (long long byte = 0; byte < count * int(sizeof(T)); byte += 64) __builtin_prefetch((const char*)p + byte);
}

// load and store convert between the stored type and Floats or Doubles, at any alignment.
FORMULA Floats load(const float* p) { return read_bytes<Floats>(p); }
FORMULA Doubles load(const double* p) { return read_bytes<Doubles>(p); }
FORMULA void store(float* p, Floats v, bool stream = false) { write_bytes(p, v, stream); }
FORMULA void store(double* p, Doubles v, bool stream = false) { write_bytes(p, v, stream); }
{% if halves %}

{# GCC makes poor code of the portable conversions, so x86 gets its instructions by name. #}
typedef unsigned short Shorts __attribute__((vector_size(16)));
typedef unsigned Words __attribute__((vector_size(32)));
{% endif %}
{% if "f16.h" in halves %}
FORMULA Floats load(const __half* p) {
  Floats v;
#ifdef __F16C__
  asm("vcvtph2ps %1, %0" : "=x"(v) : "xm"(read_bytes<Shorts>(p)));
#else
  for (int k = 0; k < 8; ++k) v[k] = widen(p[k]);
#endif
  return v;
}
FORMULA void store(__half* p, Floats v, bool stream = false) {
  Shorts halves;
#ifdef __F16C__
  asm("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(v));
#else
  for (int k = 0; k < 8; ++k) halves[k] = narrow<__half>(v[k]).bits;
#endif
  write_bytes(p, halves, stream);
}
{% endif %}
{% if "bf16.h" in halves %}
FORMULA Floats load(const __nv_bfloat16* p) {
#ifdef __AVX2__
  const Words spread = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff, 0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  Floats v;
  asm("vbroadcasti128 %1, %0\n\tvpshufb %2, %0, %0" : "=&x"(v) : "m"(*(const char(*)[16])p), "x"(spread));
  return v;
#else
  return Floats(__builtin_convertvector(read_bytes<Shorts>(p), Words) << 16);
#endif
}
FORMULA void store(__nv_bfloat16* p, Floats v) {
  Words words = rounded(Words(plain_nan(v)));
  Shorts halves;
#ifdef __AVX2__
  const Words gather = {0x07060302, 0x0f0e0b0a, ~0u, ~0u, ~0u, ~0u, 0x07060302, 0x0f0e0b0a};
  asm("vpshufb %2, %1, %1\n\tvextracti128 $1, %1, %0\n\tvpor %x1, %0, %0" : "=&x"(halves), "+x"(words) : "x"(gather));
#else
  halves = __builtin_convertvector(words >> 16, Shorts);
#endif
  write_bytes(p, halves, false);
}
{% endif %}

// Loads the first `count` lanes only; the others are zero.
template <class T> FORMULA auto load_part(const T* p, long long count) {
  T lanes[8] = {};
  __builtin_memcpy(lanes, p, count * sizeof(T));
  return load(lanes);
}
template <class T, class V> FORMULA void store_part(T* p, V v, long long count) {
  T lanes[8];
  store(lanes, v);
  __builtin_memcpy(p, lanes, count * sizeof(T));
}
