library: paged_cache
ops:
- func: write(Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, Tensor slots) -> ()
  doc: Puts each token's key and value in its slot of a paged cache. A negative slot is padding.
  types: {T: [f16, bf16, f32]}
  reference: |
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            at = divmod(slot, keys.shape[1])
            keys[at], values[at] = key[token], value[token]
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
