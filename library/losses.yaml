# Losses whose sums torch makes with atomics.
helpers: |
  def ctc(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity):
      check(0 <= reduction <= Sum, f"reduction must be 0, 1 or 2, not {reduction}")
      check(2 <= log_probs.dim() <= 3, f"log_probs must be 2-D or 3-D, not {log_probs.shape}")
      check(1 <= targets.dim() <= 2, f"targets must be 1-D or 2-D, not {targets.shape}")
      check_index_dtype(targets, "targets")
      for each in [input_lengths, target_lengths]:
          check(not each.is_floating_point(), f"lengths must be integers, not {each.dtype}")
      batch, device = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1), log_probs.device
      frames, lengths = [each.flatten().to(device, i64) for each in [input_lengths, target_lengths]]
      labels = targets.to(device, i64)
      if targets.dim() == 1:
          check(target_lengths.numel() > 0, "target_lengths must not be empty")
          total, longest = int(target_lengths.sum().item()), int(target_lengths.max().item())
          check(total == targets.size(0), f"targets must have {total} labels, not {targets.size(0)}")
          labels = _split_labels(labels, lengths, cumsum(lengths, 0), longest)
      losses = _ctc_loss(batch, labels, frames, lengths, blank, zero_infinity)
      if reduction == Mean:
          return (losses / lengths.clamp_min(1)).mean()
      return losses.sum() if reduction == Sum else losses.view(log_probs.shape[1:-1])

ops:
- func: nll_loss2d_forward(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index) -> (Tensor output, Tensor total_weight)
  doc: |
    The negative log-likelihood of (N, C, H, W) log-probabilities at (N, H, W) classes.

    Each pixel counts with its class's `weight`, unless its class is `ignore_index`. `reduction`
    is 0 for each pixel's loss, 1 for the weighted mean or 2 for the sum. `total_weight` is the
    sum of the weights, or 0 with no reduction.
  types: {T: floats}
  autogen: [out]
  reference: torch.ops.aten.nll_loss2d_forward(self, target, weight, reduction, ignore_index)
  replaces: nll_loss2d_forward
  inputs: &pixels |
    self: T[N, C, H, W]
    target: i64[N, H, W] = below(C)
    weight = None
    reduction = below(3)
  composite: |
    check(0 <= reduction <= Sum, f"reduction must be 0, 1 or 2, not {reduction}")
    check(self.dim() == 4, f"the input must be 4-D, but its shape is {self.shape}")
    weights = self.new_ones(()).expand(self.size(1)) if weight is None else weight.flatten()
    if reduction == 0:
        return _pixel_losses(self, target, weights, ignore_index), self.new_zeros(())
    return _total_pixel_loss(self, target, weights, ignore_index, reduction == Mean)

- func: nll_loss2d(Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean, SymInt ignore_index=-100) -> Tensor
  doc: The loss that `nll_loss2d_forward` gives.
  types: {T: floats}
  reference: torch.ops.aten.nll_loss2d(self, target, weight, reduction, ignore_index)
  inputs: *pixels
  composite: return nll_loss2d_forward(self, target, weight, reduction, ignore_index)[0]

- func: _pixel_losses(Tensor self, Tensor target, Tensor weight, SymInt ignore_index) -> Tensor
  kernel: |
    self: T[N, C, H, W]
    target: i64[N, H, W]
    weight: T[C]
    result: T[N, H, W]
    for n, h, w in grid(N, H, W):
        label = target[n, h, w]
        result[n, h, w] = 0 if label == ignore_index else -weight[label] * self[n, label, h, w]

- func: _total_pixel_loss(Tensor self, Tensor target, Tensor weight, SymInt ignore_index, bool mean) -> (Tensor loss, Tensor total_weight)
  inputs: weight = between(0.5, 2)
  kernel: |
    self: T[N, C, H, W]
    target: i64[N, H, W]
    weight: T[C]
    loss: T[()]
    total_weight: T[()]
    def counts(n, h, w):
        return target[n, h, w] != ignore_index
    mass = sum(weight[target[n, h, w]] for n, h, w in grid(N, H, W) if counts(n, h, w))
    total = sum(
        -weight[target[n, h, w]] * self[n, target[n, h, w], h, w]
        for n, h, w in grid(N, H, W) if counts(n, h, w)
    )
    loss[()], total_weight[()] = total / mass if mean else total, mass

- &ctc
  func: ctc_loss.Tensor(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank=0, int reduction=Mean, bool zero_infinity=False) -> Tensor
  doc: |
    The connectionist temporal classification loss of (T, N, C) or (T, C) log-probabilities.

    `targets` has a padded row of labels for each sample, or all of them end to end. `reduction`
    is 0 for each sample's loss, 2 for their sum, or 1 for their mean once each is divided by its
    target's length. A target that no alignment fits has an infinite loss and a NaN gradient, or
    with `zero_infinity` zeros for both. The gradient is the true one, also where `log_probs`
    does not come from a `log_softmax`.
  types: {T: [f32, f64]}
  replaces: ctc_loss
  inputs: |
    log_probs: T[7, N, 4] = between(-3, 0)
    targets: i64[N, 3] = between(1, 3)
    input_lengths: i64[N] = between(5, 7)
    target_lengths: i64[N] = between(0, 3)
    blank = 0
    reduction = below(3)
  composite: |
    return ctc(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)

- <<: *ctc
  func: ctc_loss.IntList(Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, int blank=0, int reduction=Mean, bool zero_infinity=False) -> Tensor
  doc: The same, with the lengths in lists.
  inputs: |
    log_probs: T[7, 2, 4] = between(-3, 0)
    targets: i64[5] = between(1, 3)
    input_lengths = [between(5, 7)] * 2
    target_lengths = [3, 2]
    blank = 0
    reduction = below(3)
  composite: |
    frames, lengths = torch.tensor(input_lengths), torch.tensor(target_lengths)
    return ctc(log_probs, targets, frames, lengths, blank, reduction, zero_infinity)

- func: _split_labels(Tensor labels, Tensor lengths, Tensor ends, SymInt S) -> Tensor
  types: {T: i64}
  inputs: |
    B = 2
    E = 5
    lengths = torch.tensor([2, 3])
    ends = torch.tensor([2, 5])
  kernel: |
    labels: i64[E]
    lengths: i64[B]
    ends: i64[B]
    result: i64[B, S]
    for b, s in grid(B, S):
        result[b, s] = labels[ends[b] - lengths[b] + s] if s < lengths[b] else 0

# State s stands for a blank if it is even, and otherwise for label s // 2. alpha[b, t, s] is the
# log-probability of being in it after t frames.
- func: _ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, bool zero_infinity) -> Tensor
  types: {T: [f32, f64]}
  inputs: |
    L = between(5, 7)
    S = between(1, 3)
    input_lengths = between(5, L)
    target_lengths = between(0, S)
    blank = 0
  kernel: |
    log_probs: T[L, B, C]
    targets: i64[B, S]
    input_lengths: i64[B]
    target_lengths: i64[B]
    check(L > 0 and B > 0, "log_probs must not be empty")
    check(0 <= blank < C, "blank must be one of the classes")
    alpha: T[B, L + 1, 2 * S + 1] = -inf
    result: T[B]
    for b in grid(B):
        frames, states = input_lengths[b], 2 * target_lengths[b] + 1
        check(0 <= frames <= L, "an input's length must be from 0 to that of log_probs")
        check(0 <= target_lengths[b] <= S, "a target's length must be from 0 to that of targets")
        alpha[b, 0, 0] = 0
        for t in range(frames):
            for s in grid(states):
                label = targets[b, s // 2] if s % 2 == 1 else blank
                may_skip = s > 2 and s % 2 == 1 and label != targets[b, s // 2 - 1]
                stay = alpha[b, t, s]
                step = alpha[b, t, s - 1] if s > 0 else -inf
                skip = alpha[b, t, s - 2] if may_skip else -inf
                total = max(stay, step, skip)
                if total != -inf:
                    total += log(exp(stay - total) + exp(step - total) + exp(skip - total))
                alpha[b, t + 1, s] = total + log_probs[t, b, label]
        on_label = alpha[b, frames, states - 2] if states > 1 else -inf
        loss = -logaddexp(alpha[b, frames, states - 1], on_label)
        if loss == inf:
            loss = 0 if zero_infinity else grad_as(loss, nan * log_probs[0, b, blank])
        result[b] = loss
