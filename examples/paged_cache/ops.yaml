library: paged_cache
ops:
- func: write(Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, Tensor slots) -> ()
  doc: Puts each token's key and value in its slot of a paged cache. A negative slot is padding.
  types: {T: [f16, bf16, f32]}
  reference: |
    real = slots >= 0
    at = slots[real] // keys.shape[1], slots[real] % keys.shape[1]
    keys[at], values[at] = key[real], value[real]
  bench: T = bf16; N = 2048; H = 8; D = 128; Pages = 1024; P = 16; slots = distinct(Pages * P)
  kernel: |
    key: T[N, H, D]
    value: T[N, H, D]
    keys: T[Pages, P, H, D]
    values: T[Pages, P, H, D]
    slots: i64[N]
    for n in grid(N):
        slot = slots[n]
        if slot < 0:
            continue
        page, offset = slot // P, slot % P
        for h, d in grid(H, D):
            keys[page, offset, h, d] = key[n, h, d]
            values[page, offset, h, d] = value[n, h, d]
