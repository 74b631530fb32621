// Rotated boxes as torchvision's CXCYWHR: centre, width, height, and degrees counter-clockwise in the picture.
// detector/portable/rotated.py has the same arithmetic for arrays.
#pragma once

struct RotatedBox { A x, y, half_width, half_height, cos, sin; };

// Taylor's series, for at most 45 degrees. Unlike the libraries' functions, it rounds alike on every device.
INLINE void cos_and_sin(A radians, A& cos, A& sin) {
  A square = radians * radians;
  cos = sin = 1;
  UNROLL for (int n = sizeof(A) == 4 ? 10 : 18; n > 0; n -= 2) {
    cos = 1 - cos * square * A(1.0 / (n * (n - 1)));
    sin = 1 - sin * square * A(1.0 / (n * (n + 1)));
  }
  sin *= radians;
}

// A box that is not finite or has no area becomes a point, which overlaps nothing.
INLINE RotatedBox load_rotated_box(const T* boxes, i64 index) {
  const T* row = boxes + 5 * index;
  A x = widen(row[0]), y = widen(row[1]), width = widen(row[2]), height = widen(row[3]), degrees = widen(row[4]);
  if (!(width > 0 && height > 0 && 0 * x + 0 * y + 0 * (width * height) + 0 * degrees == 0)) return {};
  A quarters = rint(degrees / 90);  // a quarter turn only swaps the sides, and so is exact
  bool swaps = quarters != 2 * rint(quarters / 2);
  RotatedBox box = {x, y, (swaps ? height : width) / 2, (swaps ? width : height) / 2, 0, 0};
  cos_and_sin(clamp<A>(degrees - 90 * quarters, -46, 46) * A(3.14159265358979323846 / 180), box.cos, box.sin);
  return box;
}

INLINE A area(const RotatedBox& box) { return 4 * box.half_width * box.half_height; }

// `other` in the frame in which `box` is upright around the origin.
INLINE RotatedBox seen_from(const RotatedBox& box, const RotatedBox& other) {
  A dx = other.x - box.x, dy = other.y - box.y, sin = other.sin * box.cos - other.cos * box.sin;
  A cos = sin == 0 ? 1 : other.cos * box.cos + other.sin * box.sin;  // the sum is not exactly 1
  return {dx * box.cos - dy * box.sin, dx * box.sin + dy * box.cos, other.half_width, other.half_height, cos, sin};
}

// What `box` shares with the smallest box of its own angle around `other`.
INLINE A shared_with_hull(const RotatedBox& box, const RotatedBox& other) {
  RotatedBox seen = seen_from(box, other);
  A cos = fabs(seen.cos), sin = fabs(seen.sin);
  A reach_x = seen.half_width * cos + seen.half_height * sin, reach_y = seen.half_width * sin + seen.half_height * cos;
  A width = lesser(box.half_width, seen.x + reach_x) - greater(-box.half_width, seen.x - reach_x);
  A height = lesser(box.half_height, seen.y + reach_y) - greater(-box.half_height, seen.y - reach_y);
  return greater<A>(0, width) * greater<A>(0, height);
}

// The shares of a step, from `first` to `last`, between which it is within `half` of 0.
INLINE void crossings(A start, A step, A half, A first, A last, A& enters, A& leaves) {
  A inverse = 1 / (step == 0 ? 1 : step), low = (-half - start) * inverse, high = (half - start) * inverse;
  enters = clamp(lesser(low, high), first, last), leaves = clamp(greater(low, high), first, last);
}

// The integral of x dy along an edge, with both clamped to the upright `box`.
INLINE A clamped_integral(const RotatedBox& box, A x, A y, A dx, A dy) {
  A first, last, enters, leaves;
  crossings(y, dy, box.half_height, 0, 1, first, last);
  crossings(x, dx, box.half_width, first, last, enters, leaves);
  A x_before = clamp(x + enters * dx, -box.half_width, box.half_width);
  A x_after = clamp(x + leaves * dx, -box.half_width, box.half_width), middle = (enters + leaves) / 2;
  return dy * (x_before * (middle - first) + x_after * (last - middle));
}

// The outline of `b`, clamped to `a`, encloses just what they share. That takes no list of corners and no tolerance:
// where edges are nearly parallel their crossing is ill-conditioned, but the integral hardly depends on it.
INLINE A shared_area(const RotatedBox& a, const RotatedBox& b) {
  RotatedBox seen = seen_from(a, b);
  A ux = seen.half_width * seen.cos, uy = -seen.half_width * seen.sin;
  A vx = seen.half_height * seen.sin, vy = seen.half_height * seen.cos;
  A along_width = clamped_integral(a, seen.x - ux - vx, seen.y - uy - vy, 2 * ux, 2 * uy) +
                  clamped_integral(a, seen.x + ux + vx, seen.y + uy + vy, -2 * ux, -2 * uy);
  A along_height = clamped_integral(a, seen.x + ux - vx, seen.y + uy - vy, 2 * vx, 2 * vy) +
                   clamped_integral(a, seen.x - ux + vx, seen.y - uy + vy, -2 * vx, -2 * vy);
  return along_width + along_height;
}

// For boxes that are parallel or do not meet, the hulls are exact, where the integral leaves its rounding.
INLINE A iou(const RotatedBox& a, const RotatedBox& b) {
  A most = lesser(shared_with_hull(a, b), shared_with_hull(b, a));
  A shared = (most > 0) & (seen_from(a, b).sin != 0) ? lesser(most, shared_area(a, b)) : most;
  return clamp<A>(shared / (area(a) + area(b) - shared), 0, 1);
}

// One array per field, for the CPU's vector units.
template <int N> struct RotatedBoxArray {
  A x[N], y[N], half_width[N], half_height[N], cos[N], sin[N];
  INLINE RotatedBox get(int i) const { return {x[i], y[i], half_width[i], half_height[i], cos[i], sin[i]}; }
  INLINE void set(int i, const RotatedBox& box) {
    x[i] = box.x, y[i] = box.y, half_width[i] = box.half_width, half_height[i] = box.half_height;
    cos[i] = box.cos, sin[i] = box.sin;
  }
};
