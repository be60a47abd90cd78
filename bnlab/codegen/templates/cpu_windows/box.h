// A window's positions are cut into boxes. A task copies the input that a box sees, padding and all, into
// memory of its own. This is called staging, and after it no loop has to test for an edge.

#define SHARED static __attribute__((noinline))  // compiled once, for all the kernels that call it

// Position p of `count`, at tap t, reads element p * stride + t * dilation - before of `size`.
// Its result is element first + p * step of `results`. A kernel works on `tile` positions at a time.
// An axis that `unfolds` is staged once for each tap, which is less where the taps lie far apart.
struct Axis {
  long long size, count, boxes, taps = 1, stride = 1, dilation = 1, before = 0, tile = 1, unfolds = 0;
  long long results = count, first = 0, step = 1;
};
// `pixels` pixels of the input, from `from` on, which are staged side by side from `to` on.
struct Stretch { long long to, from, pixels; };

// Lists base + i[0] * steps[0] + i[1] * steps[1] + ..., for each i[a] < counts[a]. Returns the list's end.
template <class Index> SHARED Index* enumerate(Index* list, int rank, long long base, const long long* counts, const long long* steps) {
  const long long count = *counts, step = *steps;
  if (rank == 1)
    for (long long i = 0; i < count; ++i) *list++ = Index(base + i * step);
  else
    for (long long i = 0; i < count; ++i) list = enumerate(list, rank - 1, base + i * step, counts + 1, steps + 1);
  return list;
}

template <int RANK> struct Box {
  const Axis* axes;
  long long boxes = 1, staged_pixels = 1;
  long long most[RANK], pitch[RANK];    // the positions of the largest box; staged pixels from one element to the next
  long long first[RANK], tiles[RANK];   // this box's first position, and its tiles

  __attribute__((noinline)) explicit Box(const Axis (&window)[RANK]) : axes(window) {
    for (int a = RANK - 1; a >= 0; --a) {
      const Axis& axis = axes[a];
      most[a] = ceil_div(ceil_div(axis.count, axis.tile), axis.boxes) * axis.tile;
      pitch[a] = staged_pixels, boxes *= axis.boxes;
      staged_pixels *= axis.unfolds ? most[a] * axis.taps : reach(axis, most[a]);
    }
  }
  static long long reach(const Axis& axis, long long positions) {
    return (positions - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
  }

  // Where each tap's `channels` values lie from a position's start, if a staged pixel takes `room` values.
  __attribute__((noinline)) void list_taps(int* offsets, long long channels, long long room) const {
    long long counts[RANK + 1], steps[RANK + 1];
    for (int a = 0; a < RANK; ++a)
      counts[a] = axes[a].taps, steps[a] = (axes[a].unfolds ? most[a] : axes[a].dilation) * pitch[a] * room;
    counts[RANK] = channels, steps[RANK] = 1;
    enumerate(offsets, RANK + (channels != 1), 0, counts, steps);
  }

  // Becomes box number `index`. Lists where each tile starts, staged or in place, and the pixel of its first result.
  __attribute__((noinline)) long long move_to(long long index, long long* starts, long long* pixels, long long room, bool in_place) {
    long long start = 0, start_steps[RANK], pixel = 0, pixel_steps[RANK], inputs = room, results = 1;
    for (int a = RANK - 1; a >= 0; index /= axes[a--].boxes) {
      const Axis& axis = axes[a];
      const long long all = ceil_div(axis.count, axis.tile), part = index % axis.boxes, begin = all * part / axis.boxes;
      first[a] = begin * axis.tile, tiles[a] = all * (part + 1) / axis.boxes - begin;
      start += in_place ? (first[a] * axis.stride - axis.before) * inputs : 0;
      start_steps[a] = axis.tile * (in_place ? axis.stride * inputs : (axis.unfolds ? 1 : axis.stride) * pitch[a] * room);
      pixel += (axis.first + first[a] * axis.step) * results, pixel_steps[a] = axis.tile * axis.step * results;
      inputs *= axis.size, results *= axis.results;
    }
    enumerate(starts, RANK, start, tiles, start_steps);
    return enumerate(pixels, RANK, pixel, tiles, pixel_steps) - pixels;
  }

  // Lists what has to be staged, and fills the rest with `padding`. Returns the list's end.
  template <class Real> __attribute__((noinline)) Stretch* pad(Stretch* list, Real* staged, long long room, Real padding) const {
    Stretch* const end = list_stretches(list, 0, 0, 0);
    for (long long done = 0;; done = list->to + list->pixels, ++list) {
      for (long long i = done * room, stop = (list == end ? staged_pixels : list->to) * room; i < stop; ++i) staged[i] = padding;
      if (list == end) return end;
    }
  }
  __attribute__((noinline)) Stretch* list_stretches(Stretch* list, int a, long long to, long long from) const {
    const Axis& axis = axes[a];
    const long long positions = tiles[a] * axis.tile, step = axis.unfolds ? axis.stride : 1;
    for (long long tap = 0; tap < (axis.unfolds ? axis.taps : 1); ++tap) {
      // Staged element i is element `origin + i * step`, and those from `begin` to `end` are no padding.
      const long long origin = first[a] * axis.stride + tap * axis.dilation - axis.before;
      const long long begin = ceil_div(larger(-origin, 0), step);
      const long long end = smaller(axis.unfolds ? positions : reach(axis, positions), ceil_div(larger(axis.size - origin, 0), step));
      for (long long i = begin; i < end; ++i) {
        const long long place = to + (tap * most[a] + i) * pitch[a], pixel = from * axis.size + origin + i * step;
        if (a == RANK - 1) {
          *list++ = {place, pixel, end - begin};
          break;
        }
        list = list_stretches(list, a + 1, place, pixel);
      }
    }
    return list;
  }
};

// How many taps of the window at result `pixel` lie in the input, or in that and the padding up to `ends`.
template <int RANK> SHARED long long taps_inside(const Axis (&axes)[RANK], long long pixel, const long long* ends) {
  long long taps = 1;
  for (int a = RANK - 1; a > 0; pixel /= axes[a--].count) {
    const Axis& axis = axes[a];
    const long long origin = pixel % axis.count * axis.stride - axis.before, low = ends ? -axis.before : 0;
    const long long end = smaller(axis.taps, ceil_div(larger(axis.size + (ends ? ends[a] : 0) - origin, 0), axis.dilation));
    taps *= larger(end - ceil_div(larger(low - origin, 0), axis.dilation), 0);
  }
  return taps;
}
