library: rotated_boxes
grad_order: 0
helpers: |
  def corners(x, y, w, h, angle):
      c, s = cos(angle) / 2, sin(angle) / 2
      signs = (1, 1), (-1, 1), (-1, -1), (1, -1)
      return [(x + u * w * c - v * h * s, y + u * w * s + v * h * c) for u, v in signs]

  def cross(o, a, b):
      return (a[0] - o[0]) * (b[1] - o[1]) - (a[1] - o[1]) * (b[0] - o[0])

  def intersection(first, second):
      polygon: T[8, 2]
      for i in range(4):
          polygon[i] = first[i]
      count = 4
      for side in range(4):
          a, b = second[side], second[(side + 1) % 4]
          clipped: T[8, 2]
          kept = 0
          for i in range(count):
              p, q = polygon[i], polygon[(i + 1) % count]
              dp, dq = cross(a, b, p), cross(a, b, q)
              if dp >= 0:
                  clipped[kept] = p
                  kept += 1
              if dp * dq < 0:
                  t = dp / (dp - dq)
                  clipped[kept] = p[0] + t * (q[0] - p[0]), p[1] + t * (q[1] - p[1])
                  kept += 1
          count = kept
          for i in range(count):
              polygon[i] = clipped[i]
      return sum(cross(polygon[0], polygon[i], polygon[i + 1]) for i in range(1, count - 1)) / 2
ops:
- func: iou(Tensor first, Tensor second) -> Tensor
  doc: Intersection over union of each pair of boxes, given as (x, y, width, height, radians).
  types: {T: f32}
  inputs: |
    first = between(0.5, 3)
    second = between(0.5, 3)
  bench: M = 512; N = 512
  kernel: |
    first: T[M, 5]
    second: T[N, 5]
    result: T[M, N]
    for m, n in grid(M, N):
        x1, y1, w1, h1, a1 = first[m]
        x2, y2, w2, h2, a2 = second[n]
        shared = intersection(corners(0, 0, w1, h1, a1), corners(x2 - x1, y2 - y1, w2, h2, a2))
        shared = min(shared, w1 * h1, w2 * h2)  # For boxes of no width.
        result[m, n] = 0 if shared <= 0 else shared / (w1 * h1 + w2 * h2 - shared)
