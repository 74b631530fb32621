// The sampling half of deformable convolution: bilinear samples gathered into columns, and the way back.
// B images, C channels, G offset groups, K kernel taps, and a chunk of P output positions.
// An item is one (position, group, tap). Pixels off the map count as zero.
#pragma once

struct DeformConvArgs {
  const T* input;      // [B, H, W, C]
  const void* offset;  // [B, G * K * 2, out_height, out_width] as (dy, dx), with any strides
  const void* mask;    // [B, G * K, out_height, out_width] with any strides, or null
  Column* columns;     // [P, K, C]. Backward finds their gradient here, and leaves the columns themselves
  A* grad_input;       // [B, H, W, C], added to; or null. With a `unit`, 64-bit integers
  f64* unit;           // for deform_conv_backward_exact; see ExactSums
  void* grad_offset;   // [B, out_height, out_width, G * K * 2]
  void* grad_mask;     // [B, out_height, out_width, G * K], or null
  i64 offset_strides[4];
  i64 mask_strides[4];
  i64 offset_dtype;
  i64 mask_dtype;
  i64 size[2];  // pairs are (y, x)
  i64 out_size[2];
  i64 kernel[2];
  i64 stride[2];
  i64 padding[2];
  i64 dilation[2];
  i64 channels;
  i64 offset_groups;
  i64 group_channels;  // C / G
  i64 first_image;  // the chunk begins at this image's output pixel `first_pixel`
  i64 first_pixel;
  i64 positions;  // this, an image's pixels, the channels and a chunk's items are each below 2^31
};

struct alignas(16) Sample {
  i64 corners[4];  // offsets of the group's first channel in the input, in reading order; -1 off the map
  A weights[4];    // bilinear, times the mask
  i64 column;      // the offset of that channel in the columns
  A fraction_y, fraction_x, mask;
};

INLINE unsigned items_per_position(const DeformConvArgs& a) { return a.offset_groups * a.kernel[0] * a.kernel[1]; }

// `slot` is group * K + tap. Divisions have 32 bits, which on a GPU cost a fraction of those with 64.
INLINE Sample locate(const DeformConvArgs& a, unsigned position, unsigned slot) {
  unsigned taps = a.kernel[0] * a.kernel[1], group = slot / taps, tap = slot % taps;
  unsigned pixel = unsigned(a.first_pixel) + position, row = pixel / unsigned(a.out_size[1]);
  i64 image = a.first_image + row / unsigned(a.out_size[0]);
  i64 out_y = row % unsigned(a.out_size[0]), out_x = pixel % unsigned(a.out_size[1]);
  auto read = [&](const void* data, i64 dtype, const i64* strides, i64 channel) {
    return load_as(dtype, data, image * strides[0] + channel * strides[1] + out_y * strides[2] + out_x * strides[3]);
  };
  A dy = read(a.offset, a.offset_dtype, a.offset_strides, 2 * slot);
  A dx = read(a.offset, a.offset_dtype, a.offset_strides, 2 * slot + 1);

  // The whole part is added as an integer, so the fraction keeps its precision on wide maps.
  A whole_y = floor(dy), whole_x = floor(dx);
  i64 tap_y = tap / unsigned(a.kernel[1]), tap_x = tap % unsigned(a.kernel[1]);
  i64 top = out_y * a.stride[0] - a.padding[0] + tap_y * a.dilation[0] + int(clamp(whole_y, -FAR, FAR));
  i64 left = out_x * a.stride[1] - a.padding[1] + tap_x * a.dilation[1] + int(clamp(whole_x, -FAR, FAR));

  Sample s;
  int first_channel = group * a.group_channels;
  s.fraction_y = dy - whole_y;
  s.fraction_x = dx - whole_x;
  s.mask = a.mask ? read(a.mask, a.mask_dtype, a.mask_strides, slot) : 1;
  UNROLL for (int corner = 0; corner < 4; ++corner) {
    i64 y = top + corner / 2, x = left + corner % 2;
    bool inside = y >= 0 && y < a.size[0] && x >= 0 && x < a.size[1];
    s.corners[corner] = inside ? ((image * a.size[0] + y) * a.size[1] + x) * a.channels + first_channel : -1;
    s.weights[corner] =
        (corner / 2 ? s.fraction_y : 1 - s.fraction_y) * (corner % 2 ? s.fraction_x : 1 - s.fraction_x) * s.mask;
  }
  s.column = i64(position * taps + tap) * a.channels + first_channel;
  return s;
}

// dots[corner] is the sum over the group's channels of that corner's pixel times the column's gradient.
INLINE void store_item_gradients(const DeformConvArgs& a, const Sample& s, i64 item, const A* dots) {
  item += (a.first_image * a.out_size[0] * a.out_size[1] + a.first_pixel) * items_per_position(a);
  A top = dots[0] * (1 - s.fraction_x) + dots[1] * s.fraction_x;
  A bottom = dots[2] * (1 - s.fraction_x) + dots[3] * s.fraction_x;
  A rightward = (dots[1] - dots[0]) * (1 - s.fraction_y) + (dots[3] - dots[2]) * s.fraction_y;
  store_as(a.offset_dtype, a.grad_offset, 2 * item, (bottom - top) * s.mask);
  store_as(a.offset_dtype, a.grad_offset, 2 * item + 1, rightward * s.mask);
  if (a.mask) store_as(a.mask_dtype, a.grad_mask, item, top * (1 - s.fraction_y) + bottom * s.fraction_y);
}
