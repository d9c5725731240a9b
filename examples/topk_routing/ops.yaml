library: topk_routing
grad_order: 1
ops:
- func: route(Tensor logits, int k, bool renormalize=False) -> (Tensor weights, Tensor experts)
  doc: Each token's k likeliest experts, likeliest first, and their probabilities.
  types: {T: [bf16, f32]}
  reference: |
    experts = logits.argsort(dim=-1, descending=True, stable=True)[:, :k]
    weights = logits.float().softmax(-1).gather(-1, experts)
    weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts.int()
  bench: N = 8192; E = 64; k = 8
  kernel: |
    logits: T[N, E]
    check(0 < k <= E, "k must be from 1 to the number of experts")
    weights: f32[N, k]
    experts: i32[N, k]
    for n in grid(N):
        peak = max(logits[n, e] for e in range(E))
        mass = sum(exp(logits[n, e] - peak) for e in range(E))
        taken: bool[E] = False
        total = 0.0
        for j in range(k):
            best = argmax(logits[n, e] for e in range(E) if not taken[e])
            taken[best] = True
            experts[n, j] = best
            weights[n, j] = exp(logits[n, best] - peak) / mass
            total += weights[n, j]
        if renormalize:
            for j in range(k):
                weights[n, j] /= total
