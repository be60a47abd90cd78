// Both training passes reduce a channel to two sums:
//   forward:  first = sum(x - shift),  second = sum((x - shift)^2)
//   backward: first = sum(dy),         second = sum(dy * (x - mean)), with the mean rounded as x is
// A short run of values is summed in Real, the working type. Runs are added up in double.
template <class V> struct alignas(16) alignas(V) Sums { V first, second; };

template <class V> FORMULA Sums<V> operator+(Sums<V> a, Sums<V> b) {
  return {a.first + b.first, a.second + b.second};
}

// Whether sums neither overflowed Real nor lost digits to underflow. If not, they are taken again, unless truly zero.
template <class Real, class Sum> FORMULA bool in_range(Sums<Sum> sums) {
  return is_finite(sums.first + sums.second) & (magnitude(sums.second) >= Range<Real>::SMALLEST * 0x1p26f);
}
// A second sum of 0 is usually true: a constant channel, or no gradient. But its terms may all have underflowed,
// which is likely if the values are tiny, and harmful if a large inv_std `magnifies` them.
template <class Real, class Sum> FORMULA bool truly_zero(Sums<Sum> sums, Sum value, bool magnifies) {
  const Sum tiny = Sum(sizeof(Real) == 4 ? 0x1p-48 : 0x1p-460);
  const auto ordinary = [=](Sum v) { return (v == 0) | (magnitude(v) > tiny); };
  return (sums.second == 0) & is_finite(sums.first) & ordinary(sums.first) & ordinary(value) & !magnifies;
}
