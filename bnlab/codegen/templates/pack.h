// A pack is V neighbouring values that move in one access, as one word of up to 16 bytes.
template <class T, int V> struct alignas(sizeof(T) * V) Pack { T at[V]; };
template <int BYTES> struct Word { using Type = uint4; };
template <> struct Word<8> { using Type = unsigned long long; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<2> { using Type = unsigned short; };

// Going through a word keeps the compiler from splitting the access.
template <int V, class T> FORMULA Pack<T, V> load_pack(const T* p) {
  const auto word = *reinterpret_cast<const typename Word<sizeof(T) * V>::Type*>(p);
  Pack<T, V> pack;
  memcpy(&pack, &word, sizeof pack);
  return pack;
}
template <class T, int V> FORMULA typename Word<sizeof(T) * V>::Type word_of(Pack<T, V> pack) {
  typename Word<sizeof(T) * V>::Type word;
  memcpy(&word, &pack, sizeof word);
  return word;
}
// __stwb is the ordinary store to global memory. An assignment would split a pack of 16-bit values.
template <class T, int V> FORMULA void store_pack(T* p, Pack<T, V> pack) {
  __stwb(reinterpret_cast<decltype(word_of(pack))*>(p), word_of(pack));
}
template <class T, int V> FORMULA void store_shared(Pack<T, V>& slot, Pack<T, V> pack) {
  *reinterpret_cast<decltype(word_of(pack))*>(&slot) = word_of(pack);
}
// Stores only the values whose bit is set in `lanes`.
template <class T, int V> FORMULA void store_lanes(T* p, Pack<T, V> pack, unsigned lanes) {
  if (lanes == (1u << V) - 1) return store_pack(p, pack);
#pragma unroll
  for (int k = 0; k < V; ++k)
    if (lanes >> k & 1) p[k] = pack.at[k];
}
