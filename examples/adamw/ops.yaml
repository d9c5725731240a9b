library: adamw
ops:
- func: update(Tensor(a!) p, Tensor(b!) m, Tensor(c!) v, Tensor g, SymInt step, float lr=1e-3, float b1=0.9, float b2=0.999, float eps=1e-8, float decay=1e-2) -> ()
  doc: One step of AdamW, counted from 1. The moments are float32, whatever the parameter is.
  types: {T: [bf16, f32]}
  autogen: [foreach]
  reference: |
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g * g
    p = p * (1 - lr * decay) - lr * (m / (1 - b1**step)) / ((v / (1 - b2**step)).sqrt() + eps)
  bench: shape = 2**22; step = 10; v = between(0, 1)
  pointwise: |
    m: f32
    v: f32
    check(step >= 1, "steps count from 1")
    rate = lr / (1 - b1**step)
    unbias = 1 / sqrt(1 - b2**step)
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g * g
    p = p * (1 - lr * decay) - rate * m / (sqrt(v) * unbias + eps)
