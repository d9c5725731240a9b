# Padding with the input's own values.
helpers: |
  # The position of the input that one of the output reads.
  def padded_source(position, before, length, reflects):
      at = position - before
      if reflects:
          at = length - 1 - abs(length - 1 - abs(at))
      return min(max(at, 0), length - 1)

  def pad_edges(x, padding, rank, reflects):
      check(len(padding) == 2 * rank, f"padding must have {2 * rank} items, not {len(padding)}")
      padded = _pad(as_volumes(x, rank), padding + [0] * (6 - 2 * rank), reflects)
      check(max(padded.shape[-rank:]) > 0, f"the padding {padding} leaves nothing of {x.shape}")
      return from_volumes(padded, x, rank)

ops:
- &padding
  func: reflection_pad1d(Tensor self, SymInt[2] padding) -> Tensor
  doc: |
    Pads the last axis of an (N, C, W) or (C, W) tensor with its mirror image.

    `padding` has the lengths before and after, each less than W. A negative one crops.
    The edge is not repeated.
  types: {T: [ints, floats]}
  autogen: [out]
  reference: torch.nn.functional.pad(self, padding, "reflect")
  replaces: reflection_pad1d
  inputs: |
    self: T[N, C, W]
    padding = [between(-1, 2)] * 2
  composite: return pad_edges(self, padding, 1, True)

- <<: *padding
  func: reflection_pad2d(Tensor self, SymInt[4] padding) -> Tensor
  doc: As `reflection_pad1d`, for the last two axes. `padding` starts with the last.
  replaces: reflection_pad2d
  inputs: &image |
    self: T[N, C, H, W]
    padding = [between(-1, 2)] * 4
  composite: return pad_edges(self, padding, 2, True)

- <<: *padding
  func: reflection_pad3d(Tensor self, SymInt[6] padding) -> Tensor
  doc: As `reflection_pad1d`, for the last three axes. `padding` starts with the last.
  replaces: reflection_pad3d
  inputs: &volume |
    self: T[N, C, D, H, W]
    padding = [between(0, 1)] * 6
  composite: return pad_edges(self, padding, 3, True)

- &replicating
  <<: *padding
  func: replication_pad1d(Tensor self, SymInt[2] padding) -> Tensor
  doc: |
    Pads the last axis of an (N, C, W) or (C, W) tensor with copies of its ends.

    `padding` has the lengths before and after. A negative one crops.
  reference: torch.nn.functional.pad(self, padding, "replicate")
  replaces: replication_pad1d
  composite: return pad_edges(self, padding, 1, False)

- <<: *replicating
  func: replication_pad2d(Tensor self, SymInt[4] padding) -> Tensor
  doc: As `replication_pad1d`, for the last two axes. `padding` starts with the last.
  replaces: replication_pad2d
  inputs: *image
  composite: return pad_edges(self, padding, 2, False)

- <<: *replicating
  func: replication_pad3d(Tensor self, SymInt[6] padding) -> Tensor
  doc: As `replication_pad1d`, for the last three axes. `padding` starts with the last.
  replaces: replication_pad3d
  inputs: *volume
  composite: return pad_edges(self, padding, 3, False)

- func: _pad(Tensor self, SymInt[6] padding, bool reflects) -> Tensor
  types: {T: [ints, floats]}
  layout: {result: self}
  kernel: |
    self: T[N, C, D, H, W]
    left, right, top, bottom, front, back = padding
    check(C > 0 and D > 0 and H > 0 and W > 0, "only the batch may be empty")
    is_short = max(left, right) < W and max(top, bottom) < H and max(front, back) < D
    check(is_short or not reflects, "the padding must be shorter than its axis")
    OD, OH, OW = front + D + back, top + H + bottom, left + W + right
    result: T[N, C, OD, OH, OW]
    for n, c, d, h, w in grid(N, C, OD, OH, OW):
        z = padded_source(d, front, D, reflects)
        y = padded_source(h, top, H, reflects)
        x = padded_source(w, left, W, reflects)
        result[n, c, d, h, w] = self[n, c, z, y, x]
