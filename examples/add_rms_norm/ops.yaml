library: add_rms_norm
ops:
- func: add_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps=1e-6) -> ()
  doc: Adds x to the residual stream, and leaves the stream's RMS norm in x.
  types: {T: [f16, bf16, f32]}
  reference: |
    residual += x
    x = torch.nn.functional.rms_norm(residual, weight.shape, weight, eps)
  bench: T = bf16; B = 2048; D = 4096
  kernel: |
    x: T[*B, D]
    residual: T[*B, D]
    weight: T[D]
    for b in grid(B):
        for d in grid(D):
            residual[b, d] += x[b, d]
        scale = rsqrt(sum(residual[b, d] ** 2 for d in range(D)) / D + eps)
        for d in grid(D):
            x[b, d] = residual[b, d] * scale * weight[d]
