library: knn
grad_order: 1
helpers: |
  def squared_distance(p, q):
      return sum((a - b) ** 2 for a, b in zip(p, q))
ops:
- func: knn(Tensor queries, Tensor points, int k) -> (Tensor distances, Tensor indices)
  doc: The k points that are nearest to each query, nearest first, and their squared distances.
  types: {T: f32}
  static: {k: [8, any]}
  reference: |
    every = (queries[:, :, None] - points[:, None]).square().sum(-1)
    indices = every.argsort(dim=-1, stable=True)[..., :k]
    every.gather(-1, indices), indices
  bench: B = 2; M = 512; N = 2048; k = 8
  kernel: |
    queries: T[B, M, 3]
    points: T[B, N, 3]
    check(0 < k <= N, "k must be from 1 to the number of points")
    distances: T[B, M, k]
    indices: i64[B, M, k]
    for b, m in grid(B, M):
        best: T[k] = inf
        at: i64[k] = 0
        for n in range(N):
            distance = squared_distance(queries[b, m], points[b, n])
            if distance < best[k - 1]:
                j = k - 1
                while j > 0 and distance < best[j - 1]:
                    best[j], at[j] = best[j - 1], at[j - 1]
                    j -= 1
                best[j], at[j] = distance, n
        for j in range(k):
            indices[b, m, j] = at[j]
            distances[b, m, j] = squared_distance(queries[b, m], points[b, at[j]])
