# A remainder is self - quotient * other, and the quotient is constant between jumps.
# `//` is exact, whereas self / other can round up to the next integer: 1 / 0.1 gives
# 10, but 0.1 fits into 1 only nine times.
- name: remainder.Tensor
  self: grad
  other: -grad * (self // other)

- name: fmod.Tensor
  self: grad
  other: -grad * copysign(abs(self) // abs(other), self * other)

- name: digamma
  self: grad * trigamma(self)

- name: trigamma
  self: grad * polygamma(2, self)

- name: polygamma
  self: grad * polygamma(n + 1, self)

- name: unbind.int
  self: stack(grads, dim)
  result: auto_linear

- name: stack
  tensors: unbind(grad, dim)
  result: auto_linear

- name: upsample_nearest1d
  self: _upsample_nearest1d_backward(grad, output_size, self.shape, scales)
  result: auto_linear

- name: _upsample_nearest1d_backward
  grad_output: upsample_nearest1d(grad, output_size, scales)
  result: auto_linear

- name: upsample_nearest2d
  self: _upsample_nearest2d_backward(grad, output_size, self.shape, scales_h, scales_w)
  result: auto_linear

- name: _upsample_nearest2d_backward
  grad_output: upsample_nearest2d(grad, output_size, scales_h, scales_w)
  result: auto_linear

- name: upsample_nearest3d
  self: _upsample_nearest3d_backward(grad, output_size, self.shape, scales_d, scales_h, scales_w)
  result: auto_linear

- name: _upsample_nearest3d_backward
  grad_output: upsample_nearest3d(grad, output_size, scales_d, scales_h, scales_w)
  result: auto_linear
