library: fp8_quant
grad_order: 0
helpers: |
  LARGEST = 448  # Of float8_e4m3fn.
ops:
- func: per_token(Tensor x, Tensor? limit=None) -> (Tensor q, Tensor scale)
  doc: Scales each token to the range of fp8. Magnitudes above the limit saturate.
  types: {T: [f16, bf16, f32]}
  reference: |
    peak = x.float().abs().amax(-1, keepdim=True)
    scale = ((peak if limit is None else peak.minimum(limit)) / 448).clamp(min=1e-10)
    (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale
  bench: T = bf16; B = 2048; D = 4096
  kernel: |
    x: T[*B, D]
    limit: f32[()]
    q: f8e4m3[*B, D]
    scale: f32[*B, 1]
    for b in grid(B):
        peak = max(abs(x[b, d]) for d in range(D))
        if limit is not None:
            peak = min(peak, limit[()])
        step = max(peak / LARGEST, 1e-10)
        scale[b, 0] = step
        for d in grid(D):
            q[b, d] = x[b, d] / step
