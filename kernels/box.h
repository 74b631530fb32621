// Boxes as x1, y1, x2, y2, and their overlap.
#pragma once

struct Box { A x1, y1, x2, y2; };

INLINE Box load_box(const T* boxes, i64 index) {
  Pack<4> corners = load<4>(boxes + 4 * index);
  return {corners.at[0], corners.at[1], corners.at[2], corners.at[3]};
}

INLINE A area(const Box& box) { return (box.x2 - box.x1) * (box.y2 - box.y1); }

// The operations and their order are torchvision's, so that exact ties fall the same way.
// Two empty boxes, or one that is not finite, give NaN or 0, which is above no threshold.
INLINE A iou(const Box& a, const Box& b) {
  A width = greater<A>(0, lesser(a.x2, b.x2) - greater(a.x1, b.x1));
  A height = greater<A>(0, lesser(a.y2, b.y2) - greater(a.y1, b.y1));
  A shared = width * height;
  return shared / (area(a) + area(b) - shared);
}

// One array per coordinate, for the CPU's vector units.
template <int N> struct BoxArray {
  A x1[N], y1[N], x2[N], y2[N];
  INLINE Box get(int i) const { return {x1[i], y1[i], x2[i], y2[i]}; }
  INLINE void set(int i, const Box& box) { x1[i] = box.x1, y1[i] = box.y1, x2[i] = box.x2, y2[i] = box.y2; }
};
