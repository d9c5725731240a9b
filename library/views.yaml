# Taking a tensor apart, and putting it together.
ops:
- func: unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]
  doc: |
    The slices of `input` along `dim`, as views without that axis.

    One autograd node serves them all, so the backward is linear in the input's size.
  reference: torch.unbind(self, dim)
  replaces: unbind
  composite: |
    return [self.select(dim, i) for i in range(self.size(dim))]

- func: stack(Tensor[] tensors, int dim=0) -> Tensor
  doc: |
    Joins tensors of one shape along a new axis `dim`. Their dtypes are promoted.
  autogen: [out]
  reference: torch.stack(tensors, dim)
  replaces: stack
  composite: |
    check(len(tensors) > 0, "expects a non-empty list of tensors")
    shape = tensors[0].shape
    for i, tensor in enumerate(tensors):
        check(
            tensor.shape == shape,
            f"expects each tensor to be equal size, but got {shape} at entry 0 "
            f"and {tensor.shape} at entry {i}",
        )
    if 0 <= dim < len(shape):  # This needs no view of each tensor.
        return torch.cat(tensors, dim).view(*shape[:dim], len(tensors), *shape[dim:])
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
