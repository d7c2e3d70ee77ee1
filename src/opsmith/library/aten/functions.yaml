# The built-in operators. Their names and signatures are those of PyTorch 2.13's `aten::`.
# `pointwise` makes a body elementwise, and `view_copy` gives a copy the body of its view.

# Pointwise
- func: abs(Tensor self) -> Tensor
  tags: pointwise
- func: abs_(Tensor(a!) self) -> Tensor(a!)
- func: abs.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: acos(Tensor self) -> Tensor
  tags: pointwise
- func: acos_(Tensor(a!) self) -> Tensor(a!)
- func: acos.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: acosh(Tensor self) -> Tensor
  tags: pointwise
- func: acosh_(Tensor(a!) self) -> Tensor(a!)
- func: acosh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  tags: pointwise
- func: add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)
- func: add.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
- func: add.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  tags: pointwise
  autogen: add.Scalar_out
- func: add_.Scalar(Tensor(a!) self, Scalar other, Scalar alpha=1) -> Tensor(a!)
- func: addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
  tags: pointwise
- func: addcdiv_(Tensor(a!) self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor(a!)
- func: addcdiv.out(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1, Tensor(a!) out) -> Tensor(a!)
- func: addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
  tags: pointwise
- func: addcmul_(Tensor(a!) self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor(a!)
- func: addcmul.out(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1, Tensor(a!) out) -> Tensor(a!)
- func: asin(Tensor self) -> Tensor
  tags: pointwise
- func: asin_(Tensor(a!) self) -> Tensor(a!)
- func: asin.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: asinh(Tensor self) -> Tensor
  tags: pointwise
- func: asinh_(Tensor(a!) self) -> Tensor(a!)
- func: asinh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: atan(Tensor self) -> Tensor
  tags: pointwise
- func: atan_(Tensor(a!) self) -> Tensor(a!)
- func: atan.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: atan2(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: atan2_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: atan2.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: atanh(Tensor self) -> Tensor
  tags: pointwise
- func: atanh_(Tensor(a!) self) -> Tensor(a!)
- func: atanh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_and.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: bitwise_and_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: bitwise_and.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_and.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: bitwise_and_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: bitwise_and.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_and.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: bitwise_and.Scalar_Tensor_out
- func: bitwise_left_shift.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: bitwise_left_shift_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: bitwise_left_shift.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_left_shift.Tensor_Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: bitwise_left_shift_.Tensor_Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: bitwise_left_shift.Tensor_Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_left_shift.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: bitwise_left_shift.Scalar_Tensor_out
- func: bitwise_not(Tensor self) -> Tensor
  tags: pointwise
- func: bitwise_not_(Tensor(a!) self) -> Tensor(a!)
- func: bitwise_not.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_or.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: bitwise_or_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: bitwise_or.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_or.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: bitwise_or_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: bitwise_or.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_or.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: bitwise_or.Scalar_Tensor_out
- func: bitwise_right_shift.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: bitwise_right_shift_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: bitwise_right_shift.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_right_shift.Tensor_Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: bitwise_right_shift_.Tensor_Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: bitwise_right_shift.Tensor_Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_right_shift.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: bitwise_right_shift.Scalar_Tensor_out
- func: bitwise_xor.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: bitwise_xor_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: bitwise_xor.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_xor.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: bitwise_xor_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: bitwise_xor.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_xor.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: bitwise_xor.Scalar_Tensor_out
- func: ceil(Tensor self) -> Tensor
  tags: pointwise
- func: ceil_(Tensor(a!) self) -> Tensor(a!)
- func: ceil.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor
  tags: pointwise
- func: clamp_(Tensor(a!) self, Scalar? min=None, Scalar? max=None) -> Tensor(a!)
- func: clamp.out(Tensor self, Scalar? min=None, Scalar? max=None, *, Tensor(a!) out) -> Tensor(a!)
- func: clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor
  tags: pointwise
- func: clamp_.Tensor(Tensor(a!) self, Tensor? min=None, Tensor? max=None) -> Tensor(a!)
- func: clamp.Tensor_out(Tensor self, Tensor? min=None, Tensor? max=None, *, Tensor(a!) out) -> Tensor(a!)
- func: cos(Tensor self) -> Tensor
  tags: pointwise
- func: cos_(Tensor(a!) self) -> Tensor(a!)
- func: cos.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: cosh(Tensor self) -> Tensor
  tags: pointwise
- func: cosh_(Tensor(a!) self) -> Tensor(a!)
- func: cosh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: div.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: div_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: div.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor
  tags: pointwise
- func: div_.Tensor_mode(Tensor(a!) self, Tensor other, *, str? rounding_mode) -> Tensor(a!)
- func: div.out_mode(Tensor self, Tensor other, *, str? rounding_mode, Tensor(a!) out) -> Tensor(a!)
- func: div.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  autogen: div.Scalar_out
- func: div_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor
  tags: pointwise
  autogen: div.Scalar_mode_out
- func: div_.Scalar_mode(Tensor(a!) self, Scalar other, *, str? rounding_mode) -> Tensor(a!)
- func: elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor
  tags: pointwise
- func: elu_(Tensor(a!) self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor(a!)
- func: elu.out(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1, *, Tensor(a!) out) -> Tensor(a!)
- func: eq.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: eq_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: eq.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: eq.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: eq_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: eq.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: erf(Tensor self) -> Tensor
  tags: pointwise
- func: erf_(Tensor(a!) self) -> Tensor(a!)
- func: erf.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: erfc(Tensor self) -> Tensor
  tags: pointwise
- func: erfc_(Tensor(a!) self) -> Tensor(a!)
- func: erfc.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: exp(Tensor self) -> Tensor
  tags: pointwise
- func: exp_(Tensor(a!) self) -> Tensor(a!)
- func: exp.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: exp2(Tensor self) -> Tensor
  tags: pointwise
- func: exp2_(Tensor(a!) self) -> Tensor(a!)
- func: exp2.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: expm1(Tensor self) -> Tensor
  tags: pointwise
- func: expm1_(Tensor(a!) self) -> Tensor(a!)
- func: expm1.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: floor(Tensor self) -> Tensor
  tags: pointwise
- func: floor_(Tensor(a!) self) -> Tensor(a!)
- func: floor.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: fmod.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: fmod_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: fmod.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: fmod.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: fmod_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: fmod.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: ge.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: ge_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: ge.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: ge.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: ge_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: ge.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: gelu(Tensor self, *, str approximate='none') -> Tensor
  tags: pointwise
- func: gelu_(Tensor(a!) self, *, str approximate='none') -> Tensor(a!)
- func: gelu.out(Tensor self, *, str approximate='none', Tensor(a!) out) -> Tensor(a!)
- func: gt.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: gt_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: gt.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: gt.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: gt_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: gt.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor
  tags: pointwise
- func: hardtanh_(Tensor(a!) self, Scalar min_val=-1, Scalar max_val=1) -> Tensor(a!)
- func: hardtanh.out(Tensor self, Scalar min_val=-1, Scalar max_val=1, *, Tensor(a!) out) -> Tensor(a!)
- func: isinf(Tensor self) -> Tensor
  tags: pointwise
  autogen: isinf.out
- func: isnan(Tensor self) -> Tensor
  tags: pointwise
  autogen: isnan.out
- func: le.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: le_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: le.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: le.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: le_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: le.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor
  tags: pointwise
- func: leaky_relu_(Tensor(a!) self, Scalar negative_slope=0.01) -> Tensor(a!)
- func: leaky_relu.out(Tensor self, Scalar negative_slope=0.01, *, Tensor(a!) out) -> Tensor(a!)
- func: lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor
  tags: pointwise
- func: lerp_.Scalar(Tensor(a!) self, Tensor end, Scalar weight) -> Tensor(a!)
- func: lerp.Scalar_out(Tensor self, Tensor end, Scalar weight, *, Tensor(a!) out) -> Tensor(a!)
- func: lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor
  tags: pointwise
- func: lerp_.Tensor(Tensor(a!) self, Tensor end, Tensor weight) -> Tensor(a!)
- func: lerp.Tensor_out(Tensor self, Tensor end, Tensor weight, *, Tensor(a!) out) -> Tensor(a!)
- func: log(Tensor self) -> Tensor
  tags: pointwise
- func: log_(Tensor(a!) self) -> Tensor(a!)
- func: log.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: log10(Tensor self) -> Tensor
  tags: pointwise
- func: log10_(Tensor(a!) self) -> Tensor(a!)
- func: log10.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: log1p(Tensor self) -> Tensor
  tags: pointwise
- func: log1p_(Tensor(a!) self) -> Tensor(a!)
- func: log1p.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: log2(Tensor self) -> Tensor
  tags: pointwise
- func: log2_(Tensor(a!) self) -> Tensor(a!)
- func: log2.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: logical_and(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: logical_and_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: logical_and.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: logical_not(Tensor self) -> Tensor
  tags: pointwise
- func: logical_not_(Tensor(a!) self) -> Tensor(a!)
- func: logical_not.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: logical_or(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: logical_or_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: logical_or.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: logical_xor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: logical_xor_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: logical_xor.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: lt.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: lt_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: lt.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: lt.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: lt_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: lt.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor
  tags: pointwise
  autogen: masked_fill.Scalar_out
- func: masked_fill_.Scalar(Tensor(a!) self, Tensor mask, Scalar value) -> Tensor(a!)
- func: masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor
  tags: pointwise
  autogen: masked_fill.Tensor_out
- func: masked_fill_.Tensor(Tensor(a!) self, Tensor mask, Tensor value) -> Tensor(a!)
- func: maximum(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: maximum.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: minimum(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: minimum.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: mul.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: mul_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: mul.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: mul.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  autogen: mul.Scalar_out
- func: mul_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: ne.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: ne_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: ne.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: ne.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: ne_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: ne.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: neg(Tensor self) -> Tensor
  tags: pointwise
- func: neg_(Tensor(a!) self) -> Tensor(a!)
- func: neg.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor
  tags: pointwise
- func: pow_.Tensor(Tensor(a!) self, Tensor exponent) -> Tensor(a!)
- func: pow.Tensor_Tensor_out(Tensor self, Tensor exponent, *, Tensor(a!) out) -> Tensor(a!)
- func: pow.Scalar(Scalar self, Tensor exponent) -> Tensor
  tags: pointwise
- func: pow.Scalar_out(Scalar self, Tensor exponent, *, Tensor(a!) out) -> Tensor(a!)
- func: pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor
  tags: pointwise
- func: pow_.Scalar(Tensor(a!) self, Scalar exponent) -> Tensor(a!)
- func: pow.Tensor_Scalar_out(Tensor self, Scalar exponent, *, Tensor(a!) out) -> Tensor(a!)
- func: reciprocal(Tensor self) -> Tensor
  tags: pointwise
- func: reciprocal_(Tensor(a!) self) -> Tensor(a!)
- func: reciprocal.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: relu(Tensor self) -> Tensor
  tags: pointwise
  autogen: relu.out
- func: relu_(Tensor(a!) self) -> Tensor(a!)
- func: remainder.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: remainder_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: remainder.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: remainder.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: remainder_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: remainder.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: remainder.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: remainder.Scalar_Tensor_out
- func: round(Tensor self) -> Tensor
  tags: pointwise
- func: round_(Tensor(a!) self) -> Tensor(a!)
- func: round.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: round.decimals(Tensor self, *, int decimals) -> Tensor
  tags: pointwise
- func: round_.decimals(Tensor(a!) self, *, int decimals) -> Tensor(a!)
- func: round.decimals_out(Tensor self, *, int decimals, Tensor(a!) out) -> Tensor(a!)
- func: rsqrt(Tensor self) -> Tensor
  tags: pointwise
- func: rsqrt_(Tensor(a!) self) -> Tensor(a!)
- func: rsqrt.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  tags: pointwise
  autogen: rsub.Tensor_out
- func: rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  tags: pointwise
  autogen: rsub.Scalar_out
- func: sigmoid(Tensor self) -> Tensor
  tags: pointwise
- func: sigmoid_(Tensor(a!) self) -> Tensor(a!)
- func: sigmoid.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: sign(Tensor self) -> Tensor
  tags: pointwise
- func: sign_(Tensor(a!) self) -> Tensor(a!)
- func: sign.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: silu(Tensor self) -> Tensor
  tags: pointwise
- func: silu_(Tensor(a!) self) -> Tensor(a!)
- func: silu.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: sin(Tensor self) -> Tensor
  tags: pointwise
- func: sin_(Tensor(a!) self) -> Tensor(a!)
- func: sin.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: sinh(Tensor self) -> Tensor
  tags: pointwise
- func: sinh_(Tensor(a!) self) -> Tensor(a!)
- func: sinh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor
  tags: pointwise
- func: softplus.out(Tensor self, Scalar beta=1, Scalar threshold=20, *, Tensor(a!) out) -> Tensor(a!)
- func: sqrt(Tensor self) -> Tensor
  tags: pointwise
- func: sqrt_(Tensor(a!) self) -> Tensor(a!)
- func: sqrt.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  tags: pointwise
- func: sub_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)
- func: sub.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
- func: sub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  tags: pointwise
  autogen: sub.Scalar_out
- func: sub_.Scalar(Tensor(a!) self, Scalar other, Scalar alpha=1) -> Tensor(a!)
- func: tan(Tensor self) -> Tensor
  tags: pointwise
- func: tan_(Tensor(a!) self) -> Tensor(a!)
- func: tan.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: tanh(Tensor self) -> Tensor
  tags: pointwise
- func: tanh_(Tensor(a!) self) -> Tensor(a!)
- func: tanh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: trunc(Tensor self) -> Tensor
  tags: pointwise
- func: trunc_(Tensor(a!) self) -> Tensor(a!)
- func: trunc.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: where.self(Tensor condition, Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: where.self_out(Tensor condition, Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor
  tags: pointwise
- func: where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor
  tags: pointwise
- func: clamp_max(Tensor self, Scalar max) -> Tensor
  tags: pointwise
- func: clamp_max_(Tensor(a!) self, Scalar max) -> Tensor(a!)
- func: clamp_max.out(Tensor self, Scalar max, *, Tensor(a!) out) -> Tensor(a!)
- func: clamp_max.Tensor(Tensor self, Tensor max) -> Tensor
  tags: pointwise
- func: clamp_max_.Tensor(Tensor(a!) self, Tensor max) -> Tensor(a!)
- func: clamp_max.Tensor_out(Tensor self, Tensor max, *, Tensor(a!) out) -> Tensor(a!)
- func: clamp_min(Tensor self, Scalar min) -> Tensor
  tags: pointwise
- func: clamp_min_(Tensor(a!) self, Scalar min) -> Tensor(a!)
- func: clamp_min.out(Tensor self, Scalar min, *, Tensor(a!) out) -> Tensor(a!)
- func: clamp_min.Tensor(Tensor self, Tensor min) -> Tensor
  tags: pointwise
- func: clamp_min_.Tensor(Tensor(a!) self, Tensor min) -> Tensor(a!)
- func: clamp_min.Tensor_out(Tensor self, Tensor min, *, Tensor(a!) out) -> Tensor(a!)
- func: copysign.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: copysign_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: copysign.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: copysign.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: copysign_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: copysign.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: floor_divide(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: floor_divide_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: floor_divide.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: floor_divide.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  autogen: floor_divide.Scalar_out
- func: floor_divide_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: hardsigmoid(Tensor self) -> Tensor
  tags: pointwise
- func: hardsigmoid_(Tensor(a!) self) -> Tensor(a!)
- func: hardsigmoid.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: hardswish(Tensor self) -> Tensor
  tags: pointwise
- func: hardswish_(Tensor(a!) self) -> Tensor(a!)
- func: hardswish.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: hypot(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: hypot_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: hypot.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: isfinite(Tensor self) -> Tensor
  tags: pointwise
- func: logaddexp(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: logaddexp.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: logit(Tensor self, float? eps=None) -> Tensor
  tags: pointwise
- func: logit_(Tensor(a!) self, float? eps=None) -> Tensor(a!)
- func: logit.out(Tensor self, float? eps=None, *, Tensor(a!) out) -> Tensor(a!)
- func: signbit(Tensor self) -> Tensor
  tags: pointwise
- func: signbit.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: square(Tensor self) -> Tensor
  tags: pointwise
- func: square_(Tensor(a!) self) -> Tensor(a!)
- func: square.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)

# Reductions, normalisations and matrix products
- func: sum(Tensor self, *, ScalarType? dtype=None) -> Tensor
  autogen: sum.out
- func: sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
- func: sum.IntList_out(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: prod(Tensor self, *, ScalarType? dtype=None) -> Tensor
  autogen: prod.out
- func: prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
- func: prod.int_out(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: mean(Tensor self, *, ScalarType? dtype=None) -> Tensor
- func: mean.dtype_out(Tensor self, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
- func: mean.out(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor
- func: amax.out(Tensor self, int[1] dim=[], bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: amin(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor
- func: amin.out(Tensor self, int[1] dim=[], bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
- func: max.dim_max(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) max, Tensor(b!) max_values) -> (Tensor(a!) values, Tensor(b!) indices)
- func: max(Tensor self) -> Tensor
- func: max.unary_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: max.other(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: max.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
- func: min.dim_min(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) min, Tensor(b!) min_indices) -> (Tensor(a!) values, Tensor(b!) indices)
- func: min(Tensor self) -> Tensor
- func: min.unary_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: min.other(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: min.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
- func: argmax.out(Tensor self, int? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
- func: argmin.out(Tensor self, int? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: any.dim(Tensor self, int dim, bool keepdim=False) -> Tensor
- func: any.out(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor
- func: any.dims_out(Tensor self, int[]? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: any(Tensor self) -> Tensor
- func: any.all_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: all.dim(Tensor self, int dim, bool keepdim=False) -> Tensor
- func: all.out(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor
- func: all.dims_out(Tensor self, int[]? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: all(Tensor self) -> Tensor
- func: all.all_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: var(Tensor self, bool unbiased=True) -> Tensor
- func: var.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor
- func: var.out(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor
- func: var.correction_out(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False, Tensor(a!) out) -> Tensor(a!)
- func: std(Tensor self, bool unbiased=True) -> Tensor
- func: std.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor
- func: std.out(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: std.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor
- func: std.correction_out(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False, Tensor(a!) out) -> Tensor(a!)
- func: var_mean(Tensor self, bool unbiased=True) -> (Tensor, Tensor)
- func: var_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> (Tensor, Tensor)
- func: var_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> (Tensor, Tensor)
  autogen: var_mean.correction_out
- func: logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor
- func: logsumexp.out(Tensor self, int[1] dim, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor
- func: cumsum_(Tensor(a!) self, int dim, *, ScalarType? dtype=None) -> Tensor(a!)
- func: cumsum.out(Tensor self, int dim, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor
- func: cumprod_(Tensor(a!) self, int dim, *, ScalarType? dtype=None) -> Tensor(a!)
- func: cumprod.out(Tensor self, int dim, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor
- func: softmax.int_out(Tensor self, int dim, ScalarType? dtype=None, *, Tensor(a!) out) -> Tensor(a!)
- func: _softmax(Tensor self, int dim, bool half_to_float) -> Tensor
- func: _softmax.out(Tensor self, int dim, bool half_to_float, *, Tensor(a!) out) -> Tensor(a!)
- func: log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor
- func: log_softmax.int_out(Tensor self, int dim, ScalarType? dtype=None, *, Tensor(a!) out) -> Tensor(a!)
- func: _log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor
- func: _log_softmax.out(Tensor self, int dim, bool half_to_float, *, Tensor(a!) out) -> Tensor(a!)
- func: layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, bool cudnn_enable=True) -> Tensor
- func: native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)
  autogen: native_layer_norm.out
- func: rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor
- func: mm(Tensor self, Tensor mat2) -> Tensor
- func: mm.out(Tensor self, Tensor mat2, *, Tensor(a!) out) -> Tensor(a!)
- func: addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor
- func: addmm_(Tensor(a!) self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor(a!)
- func: addmm.out(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
- func: bmm(Tensor self, Tensor mat2) -> Tensor
- func: bmm.out(Tensor self, Tensor mat2, *, Tensor(a!) out) -> Tensor(a!)
- func: linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor
- func: linear.out(Tensor input, Tensor weight, Tensor? bias=None, *, Tensor(a!) out) -> Tensor(a!)
- func: matmul(Tensor self, Tensor other) -> Tensor
- func: matmul.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)

# Attention, distances and convolutions
- func: scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor
- func: _cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor
  autogen: _cdist_forward.out
- func: _pdist_forward(Tensor self, float p=2) -> Tensor
  autogen: _pdist_forward.out
- func: convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor
  autogen: convolution.out
- func: convolution_backward(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)
  autogen: convolution_backward.out
- func: _convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, bool benchmark, bool deterministic, bool cudnn_enabled, bool allow_tf32) -> Tensor
  autogen: _convolution.out
- func: _convolution.deprecated(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, int[] output_padding, SymInt groups, bool benchmark, bool deterministic, bool cudnn_enabled) -> Tensor
- func: conv1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=1, SymInt[1] padding=0, SymInt[1] dilation=1, SymInt groups=1) -> Tensor
- func: conv2d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=1, SymInt[2] padding=0, SymInt[2] dilation=1, SymInt groups=1) -> Tensor
- func: conv3d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=1, SymInt[3] padding=0, SymInt[3] dilation=1, SymInt groups=1) -> Tensor
- func: conv_transpose1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=1, SymInt[1] padding=0, SymInt[1] output_padding=0, SymInt groups=1, SymInt[1] dilation=1) -> Tensor
- func: conv_transpose2d.input(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=1, SymInt[2] padding=0, SymInt[2] output_padding=0, SymInt groups=1, SymInt[2] dilation=1) -> Tensor
- func: conv_transpose3d.input(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=1, SymInt[3] padding=0, SymInt[3] output_padding=0, SymInt groups=1, SymInt[3] dilation=1) -> Tensor

# Batch and group normalisation, and gradients
- func: batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float momentum, float eps, bool cudnn_enabled) -> Tensor
- func: _native_batch_norm_legit(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, Tensor(b!) running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)
  autogen: _native_batch_norm_legit_functional
- func: _native_batch_norm_legit.out(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, Tensor(b!) running_var, bool training, float momentum, float eps, *, Tensor(d!) out, Tensor(e!) save_mean, Tensor(f!) save_invstd) -> (Tensor(d!), Tensor(e!), Tensor(f!))
- func: _native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)
- func: _native_batch_norm_legit.no_stats_out(Tensor input, Tensor? weight, Tensor? bias, bool training, float momentum, float eps, *, Tensor(a!) out, Tensor(b!) save_mean, Tensor(c!) save_invstd) -> (Tensor(a!), Tensor(b!), Tensor(c!))
- func: _native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, Tensor running_var, float momentum, float eps) -> (Tensor, Tensor, Tensor)
  autogen: _native_batch_norm_legit_no_training.out
- func: group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, bool cudnn_enabled=True) -> Tensor
- func: native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW, int group, float eps) -> (Tensor, Tensor, Tensor)
  autogen: native_group_norm.out
- func: native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, SymInt N, SymInt C, SymInt HxW, int group, bool[3] output_mask) -> (Tensor, Tensor, Tensor)
  autogen: native_group_norm_backward.out
- func: native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask) -> (Tensor, Tensor, Tensor)
  autogen: native_layer_norm_backward.out

# Pooling and resampling
- func: avg_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=0, bool ceil_mode=False, bool count_include_pad=True) -> Tensor
  autogen: avg_pool1d.out
- func: avg_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor
- func: avg_pool2d.out(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None, *, Tensor(a!) out) -> Tensor(a!)
- func: avg_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor
- func: avg_pool3d.out(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None, *, Tensor(a!) out) -> Tensor(a!)
- func: avg_pool2d_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor
- func: avg_pool2d_backward.grad_input(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding, bool ceil_mode, bool count_include_pad, int? divisor_override, *, Tensor(a!) grad_input) -> Tensor(a!)
- func: adaptive_avg_pool1d(Tensor self, int[1] output_size) -> Tensor
  autogen: adaptive_avg_pool1d.out
- func: _adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor
  autogen: _adaptive_avg_pool2d.out
- func: _adaptive_avg_pool3d(Tensor self, SymInt[3] output_size) -> Tensor
  autogen: _adaptive_avg_pool3d.out
- func: _adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self) -> Tensor
  autogen: _adaptive_avg_pool2d_backward.out
- func: adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor
- func: adaptive_avg_pool2d.out(Tensor self, SymInt[2] output_size, *, Tensor(a!) out) -> Tensor(a!)
- func: adaptive_avg_pool3d(Tensor self, SymInt[3] output_size) -> Tensor
- func: adaptive_avg_pool3d.out(Tensor self, SymInt[3] output_size, *, Tensor(a!) out) -> Tensor(a!)
- func: adaptive_max_pool2d(Tensor self, int[2] output_size) -> (Tensor, Tensor)
- func: adaptive_max_pool2d.out(Tensor self, int[2] output_size, *, Tensor(a!) out, Tensor(b!) indices) -> (Tensor(a!), Tensor(b!))
- func: adaptive_max_pool3d(Tensor self, int[3] output_size) -> (Tensor, Tensor)
- func: adaptive_max_pool3d.out(Tensor self, int[3] output_size, *, Tensor(a!) out, Tensor(b!) indices) -> (Tensor(a!), Tensor(b!))
- func: max_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=0, int[1] dilation=1, bool ceil_mode=False) -> Tensor
- func: max_pool1d_with_indices(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=0, int[1] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)
- func: max_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> Tensor
- func: max_pool3d(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False) -> Tensor
- func: max_pool2d_with_indices(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)
- func: max_pool2d_with_indices.out(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil_mode=False, *, Tensor(a!) out, Tensor(b!) indices) -> (Tensor(a!), Tensor(b!))
- func: max_pool3d_with_indices(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)
- func: max_pool3d_with_indices.out(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False, *, Tensor(a!) out, Tensor(b!) indices) -> (Tensor(a!), Tensor(b!))
- func: max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices) -> Tensor
- func: max_pool2d_with_indices_backward.grad_input(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices, *, Tensor(a!) grad_input) -> Tensor(a!)
- func: col2im(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> Tensor
- func: col2im.out(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride, *, Tensor(a!) out) -> Tensor(a!)
- func: upsample_nearest2d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> Tensor
  autogen: upsample_nearest2d.vec_out
- func: upsample_bilinear2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
  autogen: upsample_bilinear2d.vec_out
- func: upsample_bicubic2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
- func: upsample_linear1d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
- func: upsample_nearest1d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> Tensor
- func: upsample_nearest3d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors) -> Tensor
- func: upsample_trilinear3d.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor
- func: _upsample_bilinear2d_aa(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor
- func: _upsample_bilinear2d_aa.out(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None, *, Tensor(a!) out) -> Tensor(a!)
- func: grid_sampler_2d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor
  autogen: grid_sampler_2d.out

# Joining and padding
- func: cat(Tensor[] tensors, int dim=0) -> Tensor
- func: cat.out(Tensor[] tensors, int dim=0, *, Tensor(a!) out) -> Tensor(a!)
- func: stack(Tensor[] tensors, int dim=0) -> Tensor
- func: stack.out(Tensor[] tensors, int dim=0, *, Tensor(a!) out) -> Tensor(a!)
- func: flip(Tensor self, int[] dims) -> Tensor
  autogen: flip.out
- func: roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor
  autogen: roll.out
- func: repeat(Tensor self, SymInt[] repeats) -> Tensor
  autogen: repeat.out
- func: tril(Tensor self, SymInt diagonal=0) -> Tensor
- func: tril_(Tensor(a!) self, SymInt diagonal=0) -> Tensor(a!)
- func: tril.out(Tensor self, SymInt diagonal=0, *, Tensor(a!) out) -> Tensor(a!)
- func: triu(Tensor self, SymInt diagonal=0) -> Tensor
- func: triu_(Tensor(a!) self, SymInt diagonal=0) -> Tensor(a!)
- func: triu.out(Tensor self, SymInt diagonal=0, *, Tensor(a!) out) -> Tensor(a!)
- func: glu(Tensor self, int dim=-1) -> Tensor
- func: glu.out(Tensor self, int dim=-1, *, Tensor(a!) out) -> Tensor(a!)
- func: slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor
  tags: view_copy
  autogen: slice_scatter.out
- func: select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor
  autogen: select_scatter.out
- func: constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor
  autogen: constant_pad_nd.out
- func: reflection_pad1d(Tensor self, SymInt[2] padding) -> Tensor
- func: reflection_pad1d.out(Tensor self, SymInt[2] padding, *, Tensor(a!) out) -> Tensor(a!)
- func: reflection_pad2d(Tensor self, SymInt[4] padding) -> Tensor
- func: reflection_pad2d.out(Tensor self, SymInt[4] padding, *, Tensor(a!) out) -> Tensor(a!)
- func: reflection_pad3d(Tensor self, SymInt[6] padding) -> Tensor
- func: reflection_pad3d.out(Tensor self, SymInt[6] padding, *, Tensor(a!) out) -> Tensor(a!)
- func: replication_pad1d(Tensor self, SymInt[2] padding) -> Tensor
- func: replication_pad1d.out(Tensor self, SymInt[2] padding, *, Tensor(a!) out) -> Tensor(a!)
- func: replication_pad2d(Tensor self, SymInt[4] padding) -> Tensor
- func: replication_pad2d.out(Tensor self, SymInt[4] padding, *, Tensor(a!) out) -> Tensor(a!)
- func: replication_pad3d(Tensor self, SymInt[6] padding) -> Tensor
- func: replication_pad3d.out(Tensor self, SymInt[6] padding, *, Tensor(a!) out) -> Tensor(a!)
- func: pixel_shuffle(Tensor self, int upscale_factor) -> Tensor
  autogen: pixel_shuffle.out
- func: pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor
  autogen: pixel_unshuffle.out

# Gathering, scattering and sorting
- func: index.Tensor(Tensor self, Tensor?[] indices) -> Tensor
- func: index.Tensor_out(Tensor self, Tensor?[] indices, *, Tensor(a!) out) -> Tensor(a!)
- func: index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor
  autogen: index_put.out
- func: index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor(a!)
- func: index_select(Tensor self, int dim, Tensor index) -> Tensor
- func: index_select.out(Tensor self, int dim, Tensor index, *, Tensor(a!) out) -> Tensor(a!)
- func: index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor
- func: index_add_(Tensor(a!) self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor(a!)
- func: index_add.out(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
- func: index_copy(Tensor self, int dim, Tensor index, Tensor source) -> Tensor
- func: index_copy_(Tensor(a!) self, int dim, Tensor index, Tensor source) -> Tensor(a!)
- func: index_copy.out(Tensor self, int dim, Tensor index, Tensor source, *, Tensor(a!) out) -> Tensor(a!)
- func: index_fill.int_Scalar(Tensor self, int dim, Tensor index, Scalar value) -> Tensor
  autogen: index_fill.int_Scalar_out
- func: index_fill_.int_Scalar(Tensor(a!) self, int dim, Tensor index, Scalar value) -> Tensor(a!)
- func: index_fill.int_Tensor(Tensor self, int dim, Tensor index, Tensor value) -> Tensor
  autogen: index_fill.int_Tensor_out
- func: index_fill_.int_Tensor(Tensor(a!) self, int dim, Tensor index, Tensor value) -> Tensor(a!)
- func: gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor
- func: gather.out(Tensor self, int dim, Tensor index, *, bool sparse_grad=False, Tensor(a!) out) -> Tensor(a!)
- func: scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor
- func: scatter_.src(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!)
- func: scatter.src_out(Tensor self, int dim, Tensor index, Tensor src, *, Tensor(a!) out) -> Tensor(a!)
- func: scatter.value(Tensor self, int dim, Tensor index, Scalar value) -> Tensor
- func: scatter_.value(Tensor(a!) self, int dim, Tensor index, Scalar value) -> Tensor(a!)
- func: scatter.value_out(Tensor self, int dim, Tensor index, Scalar value, *, Tensor(a!) out) -> Tensor(a!)
- func: scatter.reduce(Tensor self, int dim, Tensor index, Tensor src, *, str reduce) -> Tensor
- func: scatter_.reduce(Tensor(a!) self, int dim, Tensor index, Tensor src, *, str reduce) -> Tensor(a!)
- func: scatter.reduce_out(Tensor self, int dim, Tensor index, Tensor src, *, str reduce, Tensor(a!) out) -> Tensor(a!)
- func: scatter.value_reduce(Tensor self, int dim, Tensor index, Scalar value, *, str reduce) -> Tensor
- func: scatter_.value_reduce(Tensor(a!) self, int dim, Tensor index, Scalar value, *, str reduce) -> Tensor(a!)
- func: scatter.value_reduce_out(Tensor self, int dim, Tensor index, Scalar value, *, str reduce, Tensor(a!) out) -> Tensor(a!)
- func: scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor
- func: scatter_add_(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!)
- func: scatter_add.out(Tensor self, int dim, Tensor index, Tensor src, *, Tensor(a!) out) -> Tensor(a!)
- func: scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True) -> Tensor
- func: scatter_reduce_.two(Tensor(a!) self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True) -> Tensor(a!)
- func: scatter_reduce.two_out(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True, Tensor(a!) out) -> Tensor(a!)
- func: masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor
  autogen: masked_scatter.out
- func: masked_scatter_(Tensor(a!) self, Tensor mask, Tensor source) -> Tensor(a!)
- func: masked_select(Tensor self, Tensor mask) -> Tensor
- func: masked_select.out(Tensor self, Tensor mask, *, Tensor(a!) out) -> Tensor(a!)
- func: nonzero(Tensor self) -> Tensor
- func: nonzero.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor
  autogen: repeat_interleave.Tensor_out
- func: sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)
- func: sort.values(Tensor self, int dim=-1, bool descending=False, *, Tensor(a!) values, Tensor(b!) indices) -> (Tensor(a!) values, Tensor(b!) indices)
- func: sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)
- func: sort.values_stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False, Tensor(a!) values, Tensor(b!) indices) -> (Tensor(a!) values, Tensor(b!) indices)
- func: topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor values, Tensor indices)
- func: topk.values(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True, *, Tensor(a!) values, Tensor(b!) indices) -> (Tensor(a!) values, Tensor(b!) indices)
- func: embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool scale_grad_by_freq=False, bool sparse=False) -> Tensor
  autogen: embedding.out
- func: embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, SymInt padding_idx, bool scale_grad_by_freq) -> Tensor
  autogen: embedding_dense_backward.out
- func: _embedding_bag(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False, int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)
  autogen: _embedding_bag.out

# Factories and copies
- func: arange(Scalar end, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
- func: arange.out(Scalar end, *, Tensor(a!) out) -> Tensor(a!)
- func: arange.start(Scalar start, Scalar end, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
- func: arange.start_step(Scalar start, Scalar end, Scalar step=1, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
- func: arange.start_out(Scalar start, Scalar end, Scalar step=1, *, Tensor(a!) out) -> Tensor(a!)
- func: empty.memory_format(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor
- func: empty.out(SymInt[] size, *, MemoryFormat? memory_format=None, Tensor(a!) out) -> Tensor(a!)
- func: empty_strided(SymInt[] size, SymInt[] stride, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
  autogen: empty_strided.out
- func: empty_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor
  autogen: empty_like.out
- func: full(SymInt[] size, Scalar fill_value, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
- func: full.out(SymInt[] size, Scalar fill_value, *, Tensor(a!) out) -> Tensor(a!)
- func: full_like(Tensor self, Scalar fill_value, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor
  autogen: full_like.out
- func: ones(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
- func: ones.out(SymInt[] size, *, Tensor(a!) out) -> Tensor(a!)
- func: ones_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor
  autogen: ones_like.out
- func: zeros(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
- func: zeros.out(SymInt[] size, *, Tensor(a!) out) -> Tensor(a!)
- func: zeros_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor
  autogen: zeros_like.out
- func: new_empty(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
  autogen: new_empty.out
- func: new_full(Tensor self, SymInt[] size, Scalar fill_value, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
  autogen: new_full.out
- func: new_ones(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
  autogen: new_ones.out
- func: new_zeros(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
  autogen: new_zeros.out
- func: scalar_tensor(Scalar s, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor
  autogen: scalar_tensor.out
- func: fill.Scalar(Tensor self, Scalar value) -> Tensor
  autogen: fill.Scalar_out
- func: fill_.Scalar(Tensor(a!) self, Scalar value) -> Tensor(a!)
- func: fill.Tensor(Tensor self, Tensor value) -> Tensor
  autogen: fill.Tensor_out
- func: fill_.Tensor(Tensor(a!) self, Tensor value) -> Tensor(a!)
- func: zero_(Tensor(a!) self) -> Tensor(a!)
  autogen: zero, zero.out
- func: copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor
  autogen: copy.out
- func: copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)
- func: _to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor
  autogen: _to_copy.out
- func: _local_scalar_dense(Tensor self) -> Scalar
- func: clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor
  autogen: clone.out

# Random. `seed` is not in PyTorch's signatures
- func: rand(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, Scalar seed) -> Tensor
- func: rand.out(SymInt[] size, *, Scalar seed, Tensor(a!) out) -> Tensor(a!)
- func: randn(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, Scalar seed) -> Tensor
- func: randn.out(SymInt[] size, *, Scalar seed, Tensor(a!) out) -> Tensor(a!)
- func: randperm(SymInt n, *, ScalarType? dtype=long, Layout? layout=None, Device? device=None, bool? pin_memory=None, Scalar seed) -> Tensor
- func: randperm.out(SymInt n, *, Scalar seed, Tensor(a!) out) -> Tensor(a!)
- func: native_dropout(Tensor input, float p, bool? train, *, Scalar seed) -> (Tensor, Tensor)
  autogen: native_dropout.out
- func: dropout(Tensor input, float p, bool train) -> Tensor

# Views
- func: alias(Tensor(a) self) -> Tensor(a)
- func: as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor(a)
- func: broadcast_to(Tensor(a) self, SymInt[] size) -> Tensor(a)
- func: chunk(Tensor(a -> *) self, int chunks, int dim=0) -> Tensor(a)[]
- func: contiguous(Tensor(a) self, *, MemoryFormat memory_format=contiguous_format) -> Tensor(a)
- func: detach(Tensor(a) self) -> Tensor(a)
- func: diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)
- func: expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)
- func: flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)
- func: narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)
- func: permute(Tensor(a) self, int[] dims) -> Tensor(a)
- func: reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)
- func: select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)
- func: slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor(a)
- func: split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]
- func: split.sizes(Tensor(a -> *) self, SymInt[] split_size, int dim=0) -> Tensor(a)[]
- func: split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]
- func: squeeze(Tensor(a) self) -> Tensor(a)
- func: squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)
- func: squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)
- func: t(Tensor(a) self) -> Tensor(a)
- func: transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)
- func: unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]
- func: unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)
- func: unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)
- func: unsqueeze(Tensor(a) self, int dim) -> Tensor(a)
- func: view(Tensor(a) self, SymInt[] size) -> Tensor(a)
- func: _unsafe_view(Tensor self, SymInt[] size) -> Tensor
  autogen: _unsafe_view.out

# Copies of views
- func: alias_copy(Tensor self) -> Tensor
  tags: view_copy
  autogen: alias_copy.out
- func: as_strided_copy(Tensor self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor
  tags: view_copy
  autogen: as_strided_copy.out
- func: detach_copy(Tensor self) -> Tensor
  tags: view_copy
  autogen: detach_copy.out
- func: diagonal_copy(Tensor self, int offset=0, int dim1=0, int dim2=1) -> Tensor
  tags: view_copy
  autogen: diagonal_copy.out
- func: expand_copy(Tensor self, SymInt[] size, *, bool implicit=False) -> Tensor
  tags: view_copy
  autogen: expand_copy.out
- func: lift_fresh_copy(Tensor self) -> Tensor
  tags: view_copy
  autogen: lift_fresh_copy.out
- func: narrow_copy(Tensor self, int dim, SymInt start, SymInt length) -> Tensor
  tags: view_copy
- func: narrow_copy.out(Tensor self, int dim, SymInt start, SymInt length, *, Tensor(a!) out) -> Tensor(a!)
- func: permute_copy(Tensor self, int[] dims) -> Tensor
  tags: view_copy
  autogen: permute_copy.out
- func: select_copy.int(Tensor self, int dim, SymInt index) -> Tensor
  tags: view_copy
  autogen: select_copy.int_out
- func: slice_copy.Tensor(Tensor self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor
  tags: view_copy
  autogen: slice_copy.Tensor_out
- func: split_copy.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]
  tags: view_copy
- func: split_copy.Tensor_out(Tensor self, SymInt split_size, int dim=0, *, Tensor(a!)[] out) -> ()
- func: split_with_sizes_copy(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[]
  tags: view_copy
- func: split_with_sizes_copy.out(Tensor self, SymInt[] split_sizes, int dim=0, *, Tensor(a!)[] out) -> ()
- func: squeeze_copy.dim(Tensor self, int dim) -> Tensor
  tags: view_copy
  autogen: squeeze_copy.dim_out
- func: squeeze_copy.dims(Tensor self, int[] dim) -> Tensor
  tags: view_copy
  autogen: squeeze_copy.dims_out
- func: t_copy(Tensor self) -> Tensor
  tags: view_copy
  autogen: t_copy.out
- func: transpose_copy.int(Tensor self, int dim0, int dim1) -> Tensor
  tags: view_copy
  autogen: transpose_copy.int_out
- func: unbind_copy.int(Tensor self, int dim=0) -> Tensor[]
  tags: view_copy
- func: unbind_copy.int_out(Tensor self, int dim=0, *, Tensor(a!)[] out) -> ()
- func: unfold_copy(Tensor self, int dimension, int size, int step) -> Tensor
  tags: view_copy
  autogen: unfold_copy.out
- func: unsqueeze_copy(Tensor self, int dim) -> Tensor
  tags: view_copy
  autogen: unsqueeze_copy.out
- func: view_as_real_copy(Tensor self) -> Tensor
  tags: view_copy
  autogen: view_as_real_copy.out
- func: view_copy(Tensor self, SymInt[] size) -> Tensor
  tags: view_copy
  autogen: view_copy.out
