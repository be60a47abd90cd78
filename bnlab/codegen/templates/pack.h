// V neighbouring values, which move in one access: 16 bytes, where the data allows.
template <class T, int V> struct alignas(sizeof(T) * V) Pack { T at[V]; };

template <int BYTES> struct Raw { using Type = uint4; };
template <> struct Raw<8> { using Type = unsigned long long; };
template <> struct Raw<4> { using Type = unsigned; };
template <> struct Raw<2> { using Type = unsigned short; };

// Going through raw words keeps the compiler from splitting the access.
template <int V, class T> FORMULA Pack<T, V> load_pack(const T* p) {
  const auto raw = *reinterpret_cast<const typename Raw<sizeof(T) * V>::Type*>(p);
  Pack<T, V> pack;
  memcpy(&pack, &raw, sizeof pack);
  return pack;
}
template <class T, int V> FORMULA typename Raw<sizeof(T) * V>::Type raw_of(Pack<T, V> pack) {
  typename Raw<sizeof(T) * V>::Type raw;
  memcpy(&raw, &pack, sizeof raw);
  return raw;
}
template <class T, int V> FORMULA void store_shared(Pack<T, V>& slot, Pack<T, V> pack) {
  *reinterpret_cast<decltype(raw_of(pack))*>(&slot) = raw_of(pack);
}
// __stwb is the ordinary store to global memory, asked for by name: an assignment of halves gets split.
template <class T, int V> FORMULA void store_pack(T* p, Pack<T, V> pack) {
  __stwb(reinterpret_cast<decltype(raw_of(pack))*>(p), raw_of(pack));
}
// Only the lanes whose bit is set.
template <class T, int V> FORMULA void store_lanes(T* p, Pack<T, V> pack, unsigned lanes) {
  if (lanes == (1u << V) - 1) return store_pack(p, pack);
#pragma unroll
  for (int k = 0; k < V; ++k)
    if (lanes >> k & 1) p[k] = pack.at[k];
}
